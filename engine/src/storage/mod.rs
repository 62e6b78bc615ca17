//! What a database keeps on disk or S3: snapshots, the manifest and the commit log.
