//! Reads on, for a while, in a body that was refused. Many clients look at no response until they have sent all of
//! their request, and would otherwise see a broken connection in place of the reason.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header;
use futures::TryStreamExt;
use hyper::body::{Frame, SizeHint};

const LONGEST: Duration = Duration::from_secs(5);

struct Lingering(Body);

pub async fn linger(request: Request) -> Request {
    // Such a client waits to be asked for its body, which reading would do.
    let waits = request.headers().contains_key(header::EXPECT);
    if waits { request } else { request.map(|body| Body::new(Lingering(body))) }
}

impl HttpBody for Lingering {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        Pin::new(&mut self.0).poll_frame(context)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        if let (false, Ok(runtime)) = (self.0.is_end_stream(), tokio::runtime::Handle::try_current()) {
            let rest = std::mem::take(&mut self.0).into_data_stream();
            runtime.spawn(tokio::time::timeout(LONGEST, rest.try_for_each(|_| std::future::ready(Ok(())))));
        }
    }
}
