//! Top-N against sorting everything.
