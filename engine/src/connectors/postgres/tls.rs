//! The TLS parameters of a url, with the meanings that libpq gives them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::connectors::Resolver;
use crate::error::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Mode {
    Disable,
    Prefer,
    Require,
    VerifyAuthority,
    VerifyFull,
}

pub struct Tls {
    mode: Mode,
    /// `None`: the system's.
    authorities: Option<PathBuf>,
    /// The client's certificate and key.
    identity: Option<(PathBuf, PathBuf)>,
}

impl Tls {
    /// The parameters in a url or in `name=value` pairs, and the rest of those.
    pub fn taken_from(url: &str, resolver: &Resolver) -> Result<(Self, String)> {
        let is_url = url.starts_with("postgres://") || url.starts_with("postgresql://");
        let host = url.find('@').unwrap_or(0);
        let query = url[host..].find('?').map_or(url.len(), |at| host + at + 1);
        let ((start, parameters), separator) = if is_url { (url.split_at(query), "&") } else { (("", url), " ") };
        let mut rest: Vec<&str> = parameters.split(separator).collect();
        let mut take = |name: &str| {
            let value = rest.extract_if(.., |pair| pair.starts_with(name)).last()?.strip_prefix(name)?;
            Some(if is_url { percent_decode_str(value).decode_utf8_lossy() } else { value.trim_matches('\'').into() })
        };
        let (mode, authorities) = (take("sslmode="), take("sslrootcert="));
        let identity = match (take("sslcert="), take("sslkey=")) {
            (Some(certificate), Some(key)) => Some((resolver.local_file(&*certificate)?, resolver.local_file(&*key)?)),
            (None, None) => None,
            _ => return Err(Error::sql("the url needs both sslcert and sslkey, or neither")),
        };
        let mode = match (mode.as_deref(), authorities.as_deref()) {
            (Some("disable"), _) => Mode::Disable,
            (Some("verify-full"), _) | (None | Some("allow" | "prefer" | "require"), Some("system")) => {
                Mode::VerifyFull
            }
            (Some("verify-ca"), _) | (None | Some("allow" | "prefer" | "require"), Some(_)) => Mode::VerifyAuthority,
            (None | Some("allow" | "prefer"), None) => Mode::Prefer,
            (Some("require"), None) => Mode::Require,
            _ => {
                let hint = "it takes disable, allow, prefer, require, verify-ca or verify-full";
                return Err(Error::sql("the url's sslmode is unknown").with_hint(hint));
            }
        };
        let authorities = authorities.filter(|path| path != "system").map(|path| resolver.local_file(&*path));
        Ok((Self { mode, authorities: authorities.transpose()?, identity }, format!("{start}{}", rest.join(separator))))
    }

    pub fn mode(&self, hosts: &[Host]) -> SslMode {
        match self.mode {
            // A Unix socket has no TLS.
            _ if !hosts.iter().any(|host| matches!(host, Host::Tcp(_))) => SslMode::Disable,
            Mode::Disable => SslMode::Disable,
            Mode::Prefer => SslMode::Prefer,
            _ => SslMode::Require,
        }
    }

    /// Reads the files anew, so that renewed certificates are taken up with the next connection.
    pub fn connector(&self) -> Result<MakeRustlsConnect> {
        let mut roots = RootCertStore::empty();
        if self.mode >= Mode::VerifyAuthority {
            let system = || Ok(rustls_native_certs::load_native_certs().certs);
            roots.add_parsable_certificates(self.authorities.as_deref().map_or_else(system, certificates)?);
        }
        #[expect(deprecated, reason = "the other provider needs more than a C compiler to build")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let verifier = Verifier { mode: self.mode, roots, algorithms: provider.signature_verification_algorithms };
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder =
            builder.map_err(Error::internal)?.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &self.identity {
            Some((certificate, key)) => {
                let secret = PrivateKeyDer::from_pem_file(key).map_err(|error| unusable(key, error))?;
                builder
                    .with_client_auth_cert(certificates(certificate)?, secret)
                    .map_err(|error| unusable(key, error))?
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(MakeRustlsConnect::new(config))
    }
}

fn unusable(file: &Path, cause: impl std::fmt::Display) -> Error {
    Error::io(format!("cannot use {}: {cause}", file.display())).with_hint("it must be a PEM file, with no passphrase")
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_file_iter(file).and_then(Iterator::collect).map_err(|error| unusable(file, error))
}

/// Checks as much of the server's certificate as the mode asks for.
#[derive(Debug)]
struct Verifier {
    mode: Mode,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.mode >= Mode::VerifyAuthority {
            let parsed = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, intermediates, now, self.algorithms.all)?;
            if self.mode == Mode::VerifyFull {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
