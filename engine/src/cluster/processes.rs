//! Ballista's scheduler and executor, with our codec.

use std::fs::File;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use ballista_core::config::TaskSchedulingPolicy;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service_with_listener};
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use tokio::runtime::{Builder, Runtime};

use super::MOST_MESSAGE_BYTES;
use super::address::Address;
use super::exec::Codec;
use super::task::Host;
use crate::api::Options;
use crate::error::{Error, Result};
use crate::pool::STACK_BYTES;
use crate::runtime::cannot_spill;
use crate::temporary;

/// Executors ask for work, so they need one port, and find a scheduler again that has been restarted.
const POLICY: TaskSchedulingPolicy = TaskSchedulingPolicy::PullStaged;
/// A busy executor is heard from every five seconds. After this many, its work is given to others.
const SILENT_SECONDS: u64 = 15;
/// A client has its result deleted once it has fetched it. This is for one that has died.
const RESULT_SECONDS: u64 = 24 * 60 * 60;

/// Where an executor keeps its shuffle. If it is killed, a later process deletes it.
struct Folder {
    lock: PathBuf,
    _held: File,
}

impl Folder {
    fn new() -> std::io::Result<Self> {
        let name = rand::random();
        let folder = Self { _held: temporary::hold(name)?, lock: temporary::lock_path(name) };
        let mut builder = std::fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
        builder.recursive(false).create(folder.path()).map(|()| folder)
    }

    fn path(&self) -> PathBuf {
        self.lock.with_extension("")
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        temporary::remove(&self.lock);
    }
}

fn runtime() -> Result<Runtime> {
    Ok(Builder::new_multi_thread()
        .thread_name("tailrace-cluster")
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()?)
}

fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).map_err(|error| Error::io(format!("cannot listen on {address}: {error}")))
}

fn warn_if_open(address: SocketAddr) {
    if !address.ip().is_loopback() {
        tracing::warn!("whoever can reach {address} can read and write files as the executors: trust this network");
    }
}

/// Runs a scheduler at `listen` until the process gets SIGINT or SIGTERM. Not for a thread of an async runtime.
pub fn scheduler(listen: SocketAddr) -> Result<()> {
    let listener = bind(listen)?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    let config = SchedulerConfig {
        bind_host: address.ip().to_string(),
        external_host: address.ip().to_string(),
        bind_port: address.port(),
        scheduling_policy: POLICY,
        executor_timeout_seconds: SILENT_SECONDS,
        expire_dead_executor_interval_seconds: 1,
        finished_job_data_clean_up_interval_seconds: RESULT_SECONDS,
        grpc_server_max_decoding_message_size: MOST_MESSAGE_BYTES as u32,
        grpc_server_max_encoding_message_size: MOST_MESSAGE_BYTES as u32,
        override_physical_codec: Some(Arc::new(Codec::default())),
        ..SchedulerConfig::default()
    };
    let failed = |cause| Error::io(format!("the scheduler failed: {cause}"));
    runtime()?.block_on(async {
        let cluster = BallistaCluster::new_from_config(&config).await.map_err(failed)?;
        let server =
            create_scheduler::<LogicalPlanNode, PhysicalPlanNode>(cluster, Arc::new(config)).await.map_err(failed)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        #[cfg(unix)]
        let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
        #[cfg(windows)]
        let mut terminate = tokio::signal::windows::ctrl_close()?;
        warn_if_open(address);
        tracing::info!("the scheduler listens on df://{address}");
        tokio::select! {
            outcome = start_grpc_service_with_listener(listener, server) => outcome.map_err(failed),
            _ = tokio::signal::ctrl_c() => Ok(()),
            _ = terminate.recv() => Ok(()),
        }
    })
}

/// Works for the scheduler at `df://host:port` until the process gets SIGINT or SIGTERM. Not for a thread of an async
/// runtime.
///
/// Clients and other executors fetch rows at `listen`, where port 0 takes any free one. `options` give the operators,
/// functions and object stores that queries may use. It runs one task for each of their
/// [`threads`](Options::threads), and the tasks share their [`memory_limit`](Options::memory_limit), which by default
/// is 70% of the machine's memory.
pub fn executor(scheduler: &str, listen: SocketAddr, options: Options) -> Result<()> {
    if options.location.is_some() || options.remote.is_some() {
        return Err(
            Error::sql("an executor has no database or cluster of its own").with_hint("give those to the client")
        );
    }
    let scheduler = Address::parse(scheduler)?;
    scheduler.has_executors()?;
    // Ballista binds the port itself, and must be told which it is.
    let address = bind(listen)?.local_addr()?;
    let host = if address.is_ipv6() { format!("[{}]", address.ip()) } else { address.ip().to_string() };
    let folder = Folder::new().map_err(cannot_spill)?;
    let config = ExecutorProcessConfig {
        // Without one, the scheduler tells others the address that it sees the executor at.
        external_host: (!address.ip().is_unspecified()).then(|| host.clone()),
        bind_host: host,
        port: address.port(),
        // Nothing else listens, but the scheduler still calls this port to stop an executor.
        grpc_port: address.port(),
        scheduler_host: scheduler.host.clone(),
        scheduler_port: scheduler.port,
        task_scheduling_policy: POLICY,
        vcores: options.threads.unwrap_or(0),
        memory_pool_size: options.memory_limit.map(|bytes| bytes as u64),
        work_dir: Some(folder.path().to_string_lossy().into_owned()),
        grpc_max_decoding_message_size: MOST_MESSAGE_BYTES as u32,
        grpc_max_encoding_message_size: MOST_MESSAGE_BYTES as u32,
        override_physical_codec: Some(Arc::new(Codec {
            host: Some(Arc::new(Host { address: address.to_string(), options })),
            ..Codec::default()
        })),
        ..ExecutorProcessConfig::default()
    };
    warn_if_open(address);
    tracing::info!("the executor listens on {address}, and works for df://{scheduler}");
    let runtime = runtime()?;
    let outcome = runtime.block_on(start_executor_process(Arc::new(config)));
    runtime.shutdown_background();
    outcome.map_err(|cause| Error::io(format!("the executor failed: {cause}")))
}
