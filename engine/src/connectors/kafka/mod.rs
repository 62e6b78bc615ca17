//! Kafka topics as sources and sinks, on librdkafka.

mod client;
mod connection;
mod outage;
mod sink;
mod source;

pub use self::sink::TopicSink;
pub use self::source::Topic;
