//! `tailrace serve`: runs the operator's script, and then answers requests until a signal comes.

use tailrace::{Server, ServerConfig};

use crate::cli::{Listening, Settings, Source};
use crate::failure::Result;
use crate::runner::Runner;
use crate::script::Script;
use crate::signals::{OnInterrupt, Signals};

pub fn run(settings: &Settings, source: Source, listening: Listening) -> Result<()> {
    let script = if source.is_given() { Script::read(source)? } else { Script::default() };
    let config = listening.config.map(ServerConfig::read).transpose()?.unwrap_or_default();
    let config = listening.http.into_iter().fold(config, ServerConfig::http);
    let config = listening.pg.into_iter().fold(config, ServerConfig::pg);
    let signals = Signals::catch()?;
    let server = Server::open(settings.options().hold_jobs(), config).wait()?;
    let stopped = server.clone();
    let control = signals.watch_closing(server.database().clone(), OnInterrupt::Finish, move || stopped.stop());
    let mut runner = Runner::new(&control, settings.output());
    let result = runner.script(&script);
    runner.end();
    control.close(result.and_then(|()| {
        // Programs read these lines to learn the ports, so no log filter hides them.
        for url in [server.http_url(), server.pg_url()].into_iter().flatten() {
            crate::screen::say(&format!("listening on {url}"));
        }
        Ok(server.run().wait()?)
    }))
}
