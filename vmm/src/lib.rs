//! The Hartbreak VMM.
