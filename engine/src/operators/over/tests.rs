//! Window functions against DataFusion.
