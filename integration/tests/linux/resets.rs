//! The test finisher, and disk writes that a reset overtakes.
