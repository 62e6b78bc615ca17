//! The options that say where a topic is and how to log in, and what librdkafka makes of them.

use std::time::Duration;

use rdkafka::ClientConfig;

use crate::connectors::{Options, Resolver};
use crate::error::{Error, Result};

pub const OPTIONS: [&str; 11] = [
    "brokers",
    "topic",
    "outage_timeout",
    "tls",
    "tls_ca",
    "tls_certificate",
    "tls_key",
    "tls_key_password",
    "sasl_mechanism",
    "sasl_username",
    "sasl_password",
];
const TLS_OPTIONS: [&str; 4] = ["tls_ca", "tls_certificate", "tls_key", "tls_key_password"];
/// Each option, and one that it cannot do without.
const NEEDS: [(&str, &str); 6] = [
    ("tls_certificate", "tls_key"),
    ("tls_key", "tls_certificate"),
    ("tls_key_password", "tls_key"),
    ("sasl_mechanism", "sasl_username"),
    ("sasl_username", "sasl_password"),
    ("sasl_password", "sasl_username"),
];
const DEFAULT_PORT: u16 = 9092;

/// A topic and the way to it. It holds the options as written, so it shows no variable's value.
#[derive(Debug, Clone)]
pub struct Connection {
    pub options: Options,
    pub resolver: Resolver,
    has_tls: bool,
    mechanism: Option<&'static str>,
    /// How long the brokers may be out of reach; `None` for ever.
    pub outage_timeout: Option<Duration>,
}

impl Connection {
    pub fn new(options: &Options, resolver: &Resolver) -> Result<Self> {
        if let Some(missing) = ["brokers", "topic"].into_iter().find(|key| !options.has(key)) {
            return Err(Error::sql(format!("Kafka needs the option {missing}"))
                .with_hint("write WITH (connector = 'kafka', brokers = 'host:9092', topic = '...')")
                .at(options.span("connector")));
        }
        if let Some((given, needed)) = NEEDS.iter().find(|(given, needed)| options.has(given) && !options.has(needed)) {
            return Err(Error::sql(format!("{given} needs {needed}")).at(options.span(given)));
        }
        let has_tls = options.boolean("tls")?.unwrap_or(TLS_OPTIONS.iter().any(|key| options.has(key)));
        if !has_tls {
            options.forbid(&TLS_OPTIONS, "with tls = false")?;
        }
        let mechanisms = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"].map(|name| (name, name));
        let mechanism = options.choice("sasl_mechanism", &mechanisms)?;
        let connection = Self {
            options: options.clone(),
            resolver: resolver.clone(),
            has_tls,
            mechanism: mechanism.or(options.has("sasl_username").then_some("PLAIN")),
            outage_timeout: options.wait("outage_timeout")?,
        };
        // Otherwise the variables and files need not be there until something is read or written.
        if resolver.is_confined() {
            connection.config()?;
        }
        Ok(connection)
    }

    /// The topic's name as it was written.
    pub fn written_topic(&self) -> &str {
        self.options.written("topic").unwrap_or_default()
    }

    pub fn topic(&self) -> Result<String> {
        let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        let name = |text: &str| ((1..250).contains(&text.len()) && text.bytes().all(is_legal)).then(|| text.into());
        Ok(self.options.parsed("topic", "one name of letters, digits, '.', '_' and '-'", name)?.unwrap_or_default())
    }

    fn brokers(&self) -> Result<Vec<(String, u16)>> {
        let list = |text: &str| text.split(',').map(host_and_port).collect();
        Ok(self.options.parsed("brokers", "host:port, or several separated by commas", list)?.unwrap_or_default())
    }

    /// What every client of this topic starts from.
    pub fn config(&self) -> Result<ClientConfig> {
        let (options, mut brokers) = (&self.options, Vec::new());
        for (host, port) in self.brokers()? {
            self.resolver.check_host(&host, port).map_err(|error| self.redacted(error).at(options.span("brokers")))?;
            brokers.push(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") });
        }
        let protocol = match (self.mechanism.is_some(), self.has_tls) {
            (false, false) => "plaintext",
            (false, true) => "ssl",
            (true, false) => "sasl_plaintext",
            (true, true) => "sasl_ssl",
        };
        let mut config = ClientConfig::new();
        config
            .set("bootstrap.servers", brokers.join(","))
            .set("security.protocol", protocol)
            .set("client.id", "tailrace")
            .set("enable.metrics.push", "false")
            .set("reconnect.backoff.max.ms", "2000")
            .set("socket.keepalive.enable", "true");
        config.extend(self.mechanism.map(|name| ("sasl.mechanism".into(), name.into())));
        let texts = [
            ("sasl_username", "sasl.username"),
            ("sasl_password", "sasl.password"),
            ("tls_key_password", "ssl.key.password"),
        ];
        for (key, property) in texts {
            config.extend(options.text(key)?.map(|text| (property.into(), text)));
        }
        let files = [("tls_ca", "ssl.ca.pem"), ("tls_certificate", "ssl.certificate.pem"), ("tls_key", "ssl.key.pem")];
        for (key, property) in files {
            let Some(path) = options.text(key)? else { continue };
            let text = self.resolver.local_file(&path).and_then(|file| {
                std::fs::read_to_string(file).map_err(|cause| Error::io(format!("cannot read {path}: {cause}")))
            });
            config.set(property, text.map_err(|error| self.redacted(error).at(options.span(key)))?);
        }
        if self.has_tls && !options.has("tls_ca") {
            // The OpenSSL that is built in does not know where this system keeps its authorities.
            config.set("ssl.ca.location", "probe");
        }
        Ok(config)
    }

    /// `text` without the value of any variable.
    pub fn redact(&self, text: &str) -> String {
        let (written, mut text) = (self.options.written("brokers").unwrap_or_default(), text.to_string());
        if written.contains("${") {
            // Messages name one broker of the list at a time.
            for (host, port) in self.brokers().unwrap_or_default() {
                text = text.replace(&format!("{host}:{port}"), written).replace(&host, written);
            }
        }
        self.options.redact(&text)
    }

    pub fn redacted(&self, error: Error) -> Error {
        error.reworded(|text| self.redact(text))
    }
}

/// Reads `host`, `host:port` or `[::1]:port`.
pub fn host_and_port(address: &str) -> Option<(String, u16)> {
    let address = address.trim();
    let (host, port) = match address.rsplit_once(':').filter(|_| !address.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok()?),
        None => (address, DEFAULT_PORT),
    };
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b".-_:".contains(&byte);
    (!host.is_empty() && host.bytes().all(is_legal)).then(|| (host.to_string(), port))
}
