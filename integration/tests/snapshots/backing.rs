//! A restored VM whose snapshot file is changed under it.
