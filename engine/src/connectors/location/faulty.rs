//! An object store for tests, which fails as it is told to.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt,
    PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

/// What becomes of a request. With `arrives` it takes effect although the caller sees an error.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    None,
    /// An error that is worth another try.
    Passing {
        arrives: bool,
    },
    /// An error that is not.
    Lasting {
        arrives: bool,
    },
    /// The process dies, so no later request arrives either.
    Crash {
        arrives: bool,
    },
}

/// One process's view of a store.
#[derive(Clone)]
pub struct FaultyStore(Arc<View>);

struct View {
    store: Arc<dyn ObjectStore>,
    /// The fault of each request, by its number from 0.
    plan: Box<dyn Fn(usize) -> Fault + Send + Sync>,
    requests: AtomicUsize,
    crashed: AtomicBool,
}

impl FaultyStore {
    pub fn new(store: Arc<dyn ObjectStore>, plan: impl Fn(usize) -> Fault + Send + Sync + 'static) -> Self {
        Self(Arc::new(View { store, plan: Box::new(plan), requests: 0.into(), crashed: false.into() }))
    }

    pub fn requests(&self) -> usize {
        self.0.requests.load(Ordering::SeqCst)
    }

    pub fn crash(&self) {
        self.0.crashed.store(true, Ordering::SeqCst);
    }

    pub fn has_crashed(&self) -> bool {
        self.0.crashed.load(Ordering::SeqCst)
    }

    async fn pass<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let fault = match self.has_crashed() {
            true => Fault::Crash { arrives: false },
            false => (self.0.plan)(self.0.requests.fetch_add(1, Ordering::SeqCst)),
        };
        let (Fault::Passing { arrives } | Fault::Lasting { arrives } | Fault::Crash { arrives }) = fault else {
            return request.await;
        };
        if matches!(fault, Fault::Crash { .. }) {
            self.crash();
        }
        if arrives {
            let _ = request.await;
        }
        Err(match fault {
            Fault::Passing { .. } => Error::Generic { store: "faulty", source: "an injected fault".into() },
            _ => Error::NotSupported { source: "an injected fault".into() },
        })
    }
}

impl fmt::Debug for FaultyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FaultyStore")
    }
}

impl fmt::Display for FaultyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[async_trait]
impl ObjectStore for FaultyStore {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        // Heartbeats follow the wall clock, so they must not shift the numbers of other requests.
        let is_heartbeat = options.mode == PutMode::Overwrite && path.as_ref().contains("leases/");
        let put = self.0.store.put_opts(path, payload, options);
        if is_heartbeat && !self.has_crashed() { put.await } else { self.pass(put).await }
    }

    async fn put_multipart_opts(&self, path: &Path, options: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        self.pass(self.0.store.put_multipart_opts(path, options)).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.pass(self.0.store.get_opts(path, options)).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let this = self.clone();
        let delete = move |path: Path| {
            let this = this.clone();
            async move { this.pass(this.0.store.delete(&path)).await.map(|()| path) }
        };
        paths.and_then(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (this, prefix) = (self.clone(), prefix.cloned());
        stream::once(async move { this.pass(async { Ok(this.0.store.list(prefix.as_ref())) }).await })
            .try_flatten()
            .boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.pass(self.0.store.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.pass(self.0.store.copy_opts(from, to, options)).await
    }
}
