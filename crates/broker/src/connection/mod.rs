//! The connection of one authenticated client, from its CONNACK until it ends.

mod client;
mod disconnect;
mod inflight;
mod rate_limiter;
mod session;

use tokio::sync::watch;
use tracing::debug;

pub use self::client::{Authorization, Client};
use self::disconnect::DisconnectReason;
use self::session::Session;
use crate::registry::ClientSlot;
use crate::state::BrokerState;
use crate::stream::PacketStream;

/// Serves `client` until it disconnects or is disconnected, and then publishes its will if due.
pub async fn serve_client(
    state: &BrokerState,
    stream: PacketStream,
    client: Client,
    mut slot: ClientSlot<'_>,
    mut reauthentication: watch::Receiver<()>,
) {
    let (principal, client_id, peer) = (client.principal(), client.client_id(), client.peer);
    debug!(
        event = "client_connected",
        principal, client_id, %peer, "{principal} connected from {peer} as {client_id:?}"
    );
    let mut session = Session::new(state, stream, &client, slot.connection_id);
    let revocation = async {
        let Client { connect, permissions, .. } = &client;
        while reauthentication.changed().await.is_ok()
            && (state.authenticator)(&connect.credentials).as_ref() == Some(permissions)
        {}
    };
    let reason = tokio::select! {
        biased;
        _ = &mut slot.eviction => DisconnectReason::Replaced,
        () = revocation => DisconnectReason::Revoked,
        Err(reason) = session.run() => reason,
    };
    reason.log(&client);
    session.close(reason).await;
}
