//! One client's MQTT byte stream, served in memory: the codec, the connection and the router.
#![no_main]

use std::sync::LazyLock;

use reticent_broker::{Broker, Credentials, Limits, Permissions, allow_all, count_packets};
use tokio::io::{self, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_all().build().expect("a runtime"));

/// Shared by all inputs, because a broker's router thread cannot be stopped.
static BROKER: LazyLock<Broker> = LazyLock::new(|| {
    let limits = Limits { messages_per_second: 0, ..Limits::default() };
    Broker::start([], authenticate_client, limits).expect("a broker without listeners")
});

/// Maps all clients to one principal, so that a long run stays below the limit on principals.
fn authenticate_client(credentials: &Credentials) -> Option<Permissions> {
    Some(Permissions { principal: "fuzzer".into(), ..allow_all(credentials)? })
}

async fn serve_client(bytes: &[u8]) {
    let (mut reader, mut writer) = io::split(BROKER.connect_in_memory().await);
    let write_request = async {
        writer.write_all(bytes).await?;
        writer.shutdown().await
    };
    // Either half fails when the broker rejects the client, which is a valid outcome.
    let mut responses = io::sink();
    _ = tokio::join!(write_request, io::copy(&mut reader, &mut responses));
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    _ = count_packets(bytes);
    RUNTIME.block_on(serve_client(bytes));
});
