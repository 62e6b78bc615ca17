//! The start of a connection: a request to cancel, or a login whose password is a token.

use pgwire::messages::startup::{Authentication, BackendKeyData, NegotiateProtocolVersion, SecretKey};

use super::Service;
use super::complaint::{Complaint, Step, Stop};
use super::conversation::Conversation;
use super::requests::{Fields, malformed};
use super::settings::Settings;
use super::wire::Wire;
use crate::server::Peer;

const VERSION_3_0: i32 = 3 << 16;
const CANCEL_REQUEST: i32 = 1234 << 16 | 5678;
/// The longest message from someone who has not logged in.
const MOST_BYTES: usize = 10_000;

impl Service {
    pub(super) async fn converse(&self, wire: &mut Wire, peer: &Peer) -> Step<()> {
        let mut startup = Fields(wire.body(MOST_BYTES).await?.ok_or_else(malformed)?);
        let version = startup.int()?;
        if version == CANCEL_REQUEST {
            self.cancel((startup.int()?, startup.int()?));
            return Ok(());
        } else if version >> 16 != VERSION_3_0 >> 16 {
            return Err(Complaint::new("0A000", "only version 3 of the protocol is spoken here").into());
        } else if self.gate.tls().is_some() && !wire.is_encrypted() {
            return Err(Complaint::new("28000", "this server takes only TLS").hint("use sslmode=verify-full").into());
        }
        let (mut settings, mut extensions) = (Settings::default(), Vec::new());
        while let Some(name) = Some(startup.text()?).filter(|name| !name.is_empty()) {
            settings.start_with(&name, startup.text()?);
            extensions.extend(name.starts_with("_pq_.").then_some(name));
        }
        if version != VERSION_3_0 || !extensions.is_empty() {
            wire.send(NegotiateProtocolVersion::new(VERSION_3_0, extensions));
        }
        let token = if self.gate.needs_token() { Some(password(wire).await?) } else { None };
        let caller = self.gate.authenticate(token.as_deref(), peer)?;
        let (session, enrolment) = (caller.session()?, self.enrol());
        wire.send(Authentication::Ok);
        settings.report_all(wire);
        wire.send(BackendKeyData::new(enrolment.key.0, SecretKey::I32(enrolment.key.1)));
        Conversation::new(wire, caller, session, settings, enrolment.cancelled.clone()).hold(self.gate.stopping()).await
    }
}

async fn password(wire: &mut Wire) -> Result<String, Stop> {
    wire.send(Authentication::CleartextPassword);
    match (wire.kind().await?, wire.body(MOST_BYTES).await?) {
        (b'p', Some(body)) => Fields(body).text(),
        _ => Err(malformed()),
    }
}
