//! Objects in a store: the blocking bridge to `object_store`, and retries.

use std::fs::File;
use std::io::{Read, Seek};
use std::ops::Range;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::path::Path as Key;
use object_store::{Error as StoreError, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};
use tokio::runtime::{Builder, Runtime};

use super::{Entry, Kind, Location};
use crate::error::{Error, Result};

const RETRIES: u32 = 5;
const PART_BYTES: u64 = 8 << 20;
/// S3 takes no more parts than this for one object.
const MOST_PARTS: u64 = 10_000;

#[derive(Clone)]
pub struct Remote {
    pub store: Arc<dyn ObjectStore>,
    /// `scheme://bucket`.
    pub url: Arc<str>,
    pub key: String,
    pub backoff: Duration,
}

pub fn connect(scheme: &str, bucket: &str) -> Result<Arc<dyn ObjectStore>> {
    match scheme {
        #[cfg(feature = "s3")]
        "s3" | "s3a" => {
            use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
            // Retries are made here, alike for every store.
            let retry = object_store::RetryConfig { max_retries: 0, ..Default::default() };
            let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry);
            let mut endpoints = [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint].into_iter();
            if endpoints.any(|key| builder.get_config_value(&key).is_some_and(|url| url.starts_with("http://"))) {
                builder = builder.with_allow_http(true);
            }
            Ok(Arc::new(builder.build()?))
        }
        #[cfg(not(feature = "s3"))]
        "s3" | "s3a" => Err(Error::sql("this build cannot open s3:// paths").with_hint("build it with the s3 feature")),
        _ => {
            Err(Error::sql(format!("no store is known for {scheme}://{bucket}")).with_hint("use a local path or s3://"))
        }
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Polls `future` on this thread, while a runtime of our own drives its sockets and timers. Unlike the executors of
/// tokio and futures, this may be called from within another executor.
pub fn block_on<F: Future>(future: F) -> Result<F::Output> {
    static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();
    let start = || Builder::new_multi_thread().worker_threads(1).thread_name("tailrace-io").enable_all().build();
    let _inside = RUNTIME.get_or_init(start).as_ref().map_err(Error::io)?.enter();
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    // The budget of a calling task would never be refilled while it waits here.
    let mut future = pin!(tokio::task::unconstrained(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return Ok(output),
            Poll::Pending => thread::park(),
        }
    }
}

fn found<T>(result: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match result {
        Err(StoreError::NotFound { .. }) => Ok(None),
        other => other.map(Some),
    }
}

impl Remote {
    fn key(&self) -> Result<Key> {
        Key::parse(&self.key).map_err(Error::sql)
    }

    /// Makes a request, again after a growing wait while it fails in a way that may pass.
    fn request<T>(&self, mut request: impl AsyncFnMut(&Key) -> object_store::Result<T>) -> Result<T> {
        let (key, mut retries) = (self.key()?, 0);
        loop {
            match block_on(request(&key))? {
                Err(error @ StoreError::Generic { .. }) if retries < RETRIES => {
                    tracing::debug!("trying {}/{key} again: {error}", self.url);
                    thread::sleep((self.backoff * (1 << retries)).mul_f64(rand::random_range(0.5..1.0)));
                    retries += 1;
                }
                Err(error @ (StoreError::PermissionDenied { .. } | StoreError::Unauthenticated { .. })) => {
                    return Err(Error::io(error).with_hint("check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"));
                }
                Err(StoreError::Precondition { .. }) => return Err(Error::io("it was replaced while it was read")),
                other => return Ok(other?),
            }
        }
    }

    fn entry(&self, object: ObjectMeta, relative: String) -> Entry {
        let location = Location(Kind::Remote(Self { key: object.location.to_string(), ..self.clone() }), None);
        Entry { location, relative, size: object.size, modified: object.last_modified.into(), tag: object.e_tag }
    }

    pub fn stat(&self) -> Result<Option<Entry>> {
        let Some(name) = self.key()?.filename().map(String::from) else { return Ok(None) };
        let (location, object) = (self.key()?, self.request(async |key| found(self.store.head(key).await))?);
        // A store that wraps another may answer with the path in that one.
        Ok(object.map(|object| self.entry(ObjectMeta { location, ..object }, name)))
    }

    pub fn list(&self, wanted: &dyn Fn(&str) -> bool) -> Result<Vec<Entry>> {
        let objects: Vec<_> = self.request(async |key| self.store.list(Some(key)).try_collect().await)?;
        let entry = |object: ObjectMeta| {
            let relative = object.location.as_ref().strip_prefix(&self.key)?.trim_start_matches('/').to_string();
            (!relative.is_empty() && relative.split('/').all(wanted)).then(|| self.entry(object, relative))
        };
        Ok(objects.into_iter().filter_map(entry).collect())
    }

    pub fn read(&self) -> Result<Option<Bytes>> {
        self.request(async |key| found(async { self.store.get(key).await?.bytes().await }.await))
    }

    /// Fails if the object no longer has this `tag`.
    pub fn read_range(&self, range: Range<u64>, tag: Option<&str>) -> Result<Bytes> {
        let options = GetOptions::new().with_range(Some(range)).with_if_match(tag);
        self.request(async |key| self.store.get_opts(key, options.clone()).await?.bytes().await)
    }

    pub fn put(&self, bytes: &Bytes) -> Result<()> {
        self.request(async |key| self.store.put(key, bytes.clone().into()).await).map(drop)
    }

    pub fn create(&self, bytes: &Bytes) -> Result<bool> {
        self.request(async |key| match self.store.put_opts(key, bytes.clone().into(), PutMode::Create.into()).await {
            Err(StoreError::AlreadyExists { .. } | StoreError::Precondition { .. }) => Ok(false),
            other => other.map(|_| true),
        })
    }

    /// Copies a local file here, one part at a time.
    pub fn upload(&self, mut file: File) -> Result<()> {
        let size = file.metadata()?.len();
        let part_bytes = PART_BYTES.max(size.div_ceil(MOST_PARTS));
        self.request(async |key| {
            let unreadable = |error| StoreError::Generic { store: "local", source: Box::new(error) };
            file.rewind().map_err(unreadable)?;
            let mut next_part = || {
                let mut part = Vec::with_capacity(size.min(part_bytes) as usize);
                (&mut file).take(part_bytes).read_to_end(&mut part).map(|_| part.into()).map_err(unreadable)
            };
            if size <= part_bytes {
                return self.store.put(key, next_part()?).await.map(drop);
            }
            let mut upload = self.store.put_multipart(key).await?;
            let sent = async {
                for _ in 0..size.div_ceil(part_bytes) {
                    upload.put_part(next_part()?).await?;
                }
                upload.complete().await.map(drop)
            };
            let sent = sent.await;
            if sent.is_err() {
                let _ = upload.abort().await;
            }
            sent
        })
    }

    pub fn rename(&self, target: &Self) -> Result<bool> {
        // Stores differ in how they refuse to copy what is missing.
        if self.stat()?.is_none() {
            return Ok(false);
        }
        let target = target.key()?;
        self.request(async |key| self.store.copy(key, &target).await)?;
        self.delete().map(|()| true)
    }

    pub fn delete(&self) -> Result<()> {
        self.request(async |key| found(self.store.delete(key).await)).map(drop)
    }
}
