//! The integration suite's library.
