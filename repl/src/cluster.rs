//! `tailrace cluster`, which runs the processes of a cluster, and `--cluster`, which uses one.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

use clap::Subcommand;
use tailrace::Options;

use crate::cli::{Settings, usage_error};
use crate::failure::Result;

#[derive(Subcommand)]
#[cfg_attr(not(feature = "cluster"), allow(dead_code))]
pub enum ClusterCommand {
    /// Hand out the tasks of replays to executors
    Scheduler {
        /// Listen at HOST:PORT, or at a PORT on loopback
        #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:50050", value_parser = address)]
        listen: SocketAddr,
    },
    /// Run tasks: one for each of --threads, which share --memory-limit
    Executor {
        /// The scheduler, as HOST:PORT or df://HOST:PORT
        #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:50050")]
        scheduler: String,
        /// Where clients and other executors fetch rows; port 0 takes any free one
        #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0", value_parser = address)]
        listen: SocketAddr,
    },
}

fn address(text: &str) -> std::result::Result<SocketAddr, &'static str> {
    let named = || text.strip_prefix("df://").unwrap_or(text).to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6);
    let on_loopback =
        text.strip_prefix(':').unwrap_or(text).parse().ok().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback.or_else(named).ok_or("write HOST:PORT, or a PORT on loopback")
}

#[cfg(feature = "cluster")]
pub fn run(settings: &Settings, command: ClusterCommand) -> Result<()> {
    if settings.db.is_some() {
        usage_error("--db goes with replay or run: a cluster's own processes keep nothing");
    }
    Ok(match command {
        ClusterCommand::Scheduler { listen } => tailrace::cluster::scheduler(listen),
        ClusterCommand::Executor { scheduler, listen } => {
            tailrace::cluster::executor(&scheduler, listen, settings.options())
        }
    }?)
}

#[cfg(feature = "cluster")]
pub fn using(options: Options, scheduler: &str) -> Options {
    options.cluster(scheduler)
}

#[cfg(not(feature = "cluster"))]
const LEFT_OUT: &str = "this build cannot use a cluster: build it with the cluster feature";

#[cfg(not(feature = "cluster"))]
pub fn run(_: &Settings, _: ClusterCommand) -> Result<()> {
    Err(crate::failure::Failure::new(LEFT_OUT))
}

#[cfg(not(feature = "cluster"))]
pub fn using(_: Options, _: &str) -> Options {
    usage_error(LEFT_OUT)
}
