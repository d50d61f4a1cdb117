//! What sets the clones of one snapshot apart.
