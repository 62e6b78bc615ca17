//! Gives a plan to Ballista's scheduler, waits for it, and fetches its result.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ballista_core::client::BallistaClient;
use ballista_core::config as settings;
use ballista_core::extension::BallistaGrpcMetadataInterceptor;
use ballista_core::serde::protobuf::execute_query_params::Query;
use ballista_core::serde::protobuf::job_status::Status;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use ballista_core::serde::protobuf::{
    CancelJobParams, CleanJobDataParams, ExecuteQueryParams, GetJobStatusParams, KeyValuePair, PartitionLocation,
    execute_query_result,
};
use ballista_core::utils::{GrpcClientConfig, create_grpc_client_endpoint};
use ballista_core::version::BALLISTA_VERSION_HEADER;
use datafusion::physical_plan::ExecutionPlan;
use datafusion_proto::physical_plan::AsExecutionPlan;
use datafusion_proto::protobuf::PhysicalPlanNode;
use futures::StreamExt;

use super::MOST_MESSAGE_BYTES;
use super::address::Address;
use super::exec::Codec;
use super::inbox::Inbox;
use super::notices::unwrap;
use super::stages::Input;
use crate::connectors::block_on;
use crate::error::{Error, Result};
use crate::runtime::Control;

/// Ballista makes lost rows again within a job. A job is given again if that fails, or if its result is lost.
const ATTEMPTS: usize = 3;
const POLL: Duration = Duration::from_millis(20);
/// For a moment, Ballista knows nothing of a job that it has just accepted or is moving to the finished ones.
const MISLAID: Duration = Duration::from_secs(5);
/// How often it asks whether there are executors, and how long it waits for one.
const PROBE: Duration = Duration::from_secs(2);
const WITHOUT_EXECUTORS: Duration = Duration::from_secs(60);

const SETTINGS: [(&str, &str); 7] = [
    // Each row is a packet, which is as large as a batch and is already compressed.
    ("datafusion.execution.batch_size", "1"),
    (settings::BALLISTA_SHUFFLE_SORT_BASED_BATCH_SIZE, "1"),
    (settings::BALLISTA_SHUFFLE_COMPRESSION_CODEC, "none"),
    (settings::BALLISTA_SHUFFLE_SORT_BASED_MEMORY_LIMIT_PER_TASK_BYTES, "33554432"),
    (settings::BALLISTA_SCHEDULER_MAX_PARTITIONS_PER_TASK, "1"),
    (settings::BALLISTA_CLIENT_IO_RETRY_WAIT_TIME_MS, "500"),
    (settings::BALLISTA_CLIENT_GRPC_MAX_MESSAGE_SIZE, "1073741824"),
];

enum Failure {
    /// Another attempt may do better.
    Passing(String),
    Lasting(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Lasting(error)
    }
}

fn passing(cause: impl std::fmt::Display) -> Failure {
    Failure::Passing(cause.to_string())
}

/// Runs `plan`, and gives the packets of its last stage, whose rows are `result`.
pub fn submit(scheduler: &Address, plan: Arc<dyn ExecutionPlan>, result: &Input, control: &Control) -> Result<Inbox> {
    let (mut encoded, mut attempt) = (Vec::new(), 1);
    PhysicalPlanNode::try_from_physical_plan(plan, &Codec::default())?.try_encode(&mut encoded)?;
    loop {
        match block_on(run(scheduler, encoded.clone(), result, control))? {
            Ok(inbox) => return Ok(inbox),
            Err(Failure::Lasting(error)) => return Err(error),
            Err(Failure::Passing(cause)) => {
                scheduler.has_executors()?;
                if attempt == ATTEMPTS {
                    return Err(Error::io(format!("the cluster failed {ATTEMPTS} times: {cause}"))
                        .with_hint("every machine must reach each executor at the address that it listens on"));
                }
                tracing::warn!("the cluster failed, and gets the query again: {cause}");
            }
        }
        attempt += 1;
    }
}

async fn run(scheduler: &Address, plan: Vec<u8>, result: &Input, control: &Control) -> Result<Inbox, Failure> {
    let endpoint = create_grpc_client_endpoint(format!("http://{scheduler}"), Some(&GrpcClientConfig::default()));
    let channel = endpoint.map_err(passing)?.connect().await.map_err(passing)?;
    let version = [(BALLISTA_VERSION_HEADER.to_string(), ballista_core::BALLISTA_VERSION.to_string())];
    let mut client =
        SchedulerGrpcClient::with_interceptor(channel, BallistaGrpcMetadataInterceptor::new(version.into()))
            .max_encoding_message_size(MOST_MESSAGE_BYTES)
            .max_decoding_message_size(MOST_MESSAGE_BYTES);
    let id = format!("{:032x}", rand::random::<u128>());
    let settings = SETTINGS.map(|(key, value)| KeyValuePair { key: key.into(), value: Some(value.into()) }).into();
    let query = Some(Query::PhysicalPlan(plan));
    let answer =
        client.execute_query(ExecuteQueryParams { query, settings, session_id: id.clone(), operation_id: id }).await;
    let refused = |why: String| {
        Error::io(format!("the scheduler at {scheduler} refuses the query: {why}"))
            .with_hint("start it with tailrace cluster scheduler, of the same version")
    };
    let job_id = match answer.map_err(|status| refused(status.message().into()))?.into_inner().result {
        Some(execute_query_result::Result::Success(accepted)) => accepted.job_id,
        other => return Err(refused(format!("{other:?}")).into()),
    };
    let outcome = async {
        let mut staffing = Staffing { scheduler, probed: Instant::now(), lacking_since: None };
        let mut unknown_since = None;
        loop {
            control.check()?;
            let answer = client.get_job_status(GetJobStatusParams { job_id: job_id.clone() }).await;
            match answer.map_err(|status| passing(status.message()))?.into_inner().status.and_then(|job| job.status) {
                Some(Status::Successful(job)) => return fetch(job.partition_location, result, control).await,
                Some(Status::Failed(job)) => return Err(unwrap(&job.error).map_or(passing(&job.error), Failure::from)),
                Some(_) => {
                    unknown_since = None;
                    staffing.check()?;
                }
                None if unknown_since.get_or_insert_with(Instant::now).elapsed() < MISLAID => {}
                None => return Err(passing("the scheduler has forgotten it")),
            }
            tokio::time::sleep(POLL).await;
        }
    };
    let outcome = outcome.await;
    // The scheduler tidies up by itself in the end, so these may fail.
    if outcome.is_err() {
        let _ = client.cancel_job(CancelJobParams { job_id: job_id.clone() }).await;
    }
    let _ = client.clean_job_data(CleanJobDataParams { job_id, remove_stage_ids: Vec::new() }).await;
    outcome
}

/// Ballista would wait for ever where there is no executor.
struct Staffing<'a> {
    scheduler: &'a Address,
    probed: Instant,
    lacking_since: Option<Instant>,
}

impl Staffing<'_> {
    fn check(&mut self) -> Result<()> {
        let scheduler = self.scheduler;
        if self.probed.elapsed() >= PROBE {
            self.probed = Instant::now();
            if scheduler.has_executors()? {
                self.lacking_since = None;
            } else if self.lacking_since.is_none() {
                tracing::warn!("the scheduler at {scheduler} has no executor; waiting for one");
                self.lacking_since = Some(self.probed);
            }
        }
        if self.lacking_since.is_some_and(|since| since.elapsed() >= WITHOUT_EXECUTORS) {
            return Err(Error::io(format!("the scheduler at {scheduler} has had no executor for a minute"))
                .with_hint(format!("start one with: tailrace cluster executor --scheduler {scheduler}")));
        }
        Ok(())
    }
}

async fn fetch(locations: Vec<PartitionLocation>, result: &Input, control: &Control) -> Result<Inbox, Failure> {
    let (mut inbox, mut problem) = (Inbox::new()?, passing("a part of the result is missing"));
    for location in locations {
        match fetch_one(location, &mut inbox, control).await {
            Ok(()) => {}
            // Ballista also lists the results of tasks that it has since run again.
            Err(Failure::Passing(cause)) => problem = Failure::Passing(cause),
            Err(lasting) => return Err(lasting),
        }
    }
    if inbox.seal(std::slice::from_ref(result), 0) { Ok(inbox) } else { Err(problem) }
}

async fn fetch_one(location: PartitionLocation, inbox: &mut Inbox, control: &Control) -> Result<(), Failure> {
    let layout = location.layout();
    let (Some(executor), Some(partition)) = (location.executor_meta, location.partition_id) else {
        return Err(passing("the scheduler does not say where the result is"));
    };
    let (host, port) = (&executor.host, executor.port as u16);
    let lost = |cause: &dyn std::fmt::Display| passing(format!("cannot fetch rows from {host}:{port}: {cause}"));
    let client = BallistaClient::try_new(host, port, MOST_MESSAGE_BYTES, false, None, 1, 0, 0, 0).await;
    let (mut client, partition) = (client.map_err(|cause| lost(&cause))?, partition.into());
    let packets = client.fetch_partition(&executor.id, &partition, location.file_id, layout, true).await;
    let mut packets = packets.map_err(|cause| lost(&cause))?;
    while let Some(packets) = packets.next().await {
        control.check()?;
        inbox.add(&packets.map_err(|cause| lost(&cause))?)?;
    }
    Ok(())
}
