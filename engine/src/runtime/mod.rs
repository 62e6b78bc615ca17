//! What runs plans: steps, shards and scans.
