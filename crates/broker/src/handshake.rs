//! From an accepted socket to an authenticated client: TLS, CONNECT and CONNACK.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::OwnedSemaphorePermit;
use tokio_rustls::TlsAcceptor;
use tracing::{debug, warn};

use crate::codec::{ClientPacket, Connect, DecodeError, ReasonCode, ServerPacket, Version};
use crate::connection::{self, Authorization, Client};
use crate::discards::DiscardReason;
use crate::limits::{MAX_CONNECT_BYTES, MAX_NAME_BYTES};
use crate::registry::ClientSlot;
use crate::state::BrokerState;
use crate::stream::PacketStream;

/// The reason for a CONNACK with an error code.
#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("{0}; set the client to MQTT 3.1.1 or 5")]
    Version(DecodeError),
    #[error("its client id has {0} bytes, expected at most {MAX_NAME_BYTES}; shorten it")]
    ClientIdTooLong(usize),
    #[error("it requests a persistent session with an empty client id; set a client id")]
    ClientIdRequired,
    #[error("it requests enhanced authentication; use a username and password")]
    AuthenticationMethod,
    #[error("its login is wrong or revoked; check its token, or enroll it again")]
    Login,
    #[error("it may not publish to the topic of its will; check its settings")]
    Will,
    #[error("there are too many connections, in total or of this principal; close some")]
    TooManyConnections,
}

impl Refusal {
    fn reason_code(&self) -> ReasonCode {
        match self {
            Self::Version(_) => ReasonCode::UnsupportedProtocolVersion,
            Self::ClientIdTooLong(_) | Self::ClientIdRequired => ReasonCode::ClientIdNotValid,
            Self::AuthenticationMethod => ReasonCode::BadAuthenticationMethod,
            Self::Login => ReasonCode::BadUsernameOrPassword,
            Self::Will => ReasonCode::NotAuthorized,
            Self::TooManyConnections => ReasonCode::ServerUnavailable,
        }
    }
}

/// Serves `stream` from its first byte until it is closed. Holds `permit` during the handshake.
pub async fn serve_stream(
    state: Arc<BrokerState>,
    permit: OwnedSemaphorePermit,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    peer: SocketAddr,
    tls: Option<TlsAcceptor>,
) {
    // Subscribed before authentication, so that a concurrent revocation is not missed.
    let reauthentication = state.reauthentication.subscribe();
    let handshake = async {
        let mut stream = match tls {
            Some(tls) => PacketStream::new(tls.accept(stream).await?),
            None => PacketStream::new(stream),
        };
        let accepted = handle_connect(&state, &mut stream, peer).await?;
        io::Result::Ok(accepted.map(|(client, slot)| (stream, client, slot)))
    };
    let result = tokio::select! {
        result = handshake => result,
        () = state.handshake_limiter.wait_for_timeout() => Err(io::ErrorKind::TimedOut.into()),
        () = state.dispatcher.wait_until_stopped() => return,
    };
    drop(permit);
    match result {
        Ok(Some((stream, client, slot))) => {
            connection::serve_client(&state, stream, client, slot, reauthentication).await;
        }
        Ok(None) => {}
        Err(error) if error.kind() == io::ErrorKind::InvalidData => warn!(
            event = "handshake_failed",
            %peer,
            %error,
            "the handshake with {peer} failed: {error}; check the client's scheme, port and CA"
        ),
        // Port scans and TCP health checks take this branch.
        Err(error) => debug!(
            event = "handshake_abandoned",
            %peer, %error, "{peer} did not complete its handshake: {error}"
        ),
    }
}

/// Reads the CONNECT and answers it. Returns `None` if the client was refused.
async fn handle_connect<'a>(
    state: &'a BrokerState,
    stream: &mut PacketStream,
    peer: SocketAddr,
) -> io::Result<Option<(Client, ClientSlot<'a>)>> {
    let connect = read_connect(stream).await?;
    let client_id = connect.as_ref().ok().map(|connect| connect.credentials.client_id.clone());
    let client_id = client_id.filter(|client_id| client_id.len() <= MAX_NAME_BYTES);
    match connect.and_then(|connect| accept_client(state, connect, peer)) {
        Ok((client, slot)) => {
            let is_assigned = client_id.is_some_and(|client_id| client_id.is_empty());
            stream.attach_counters(&slot.counters);
            stream.queue_packet(&ServerPacket::ConnAckSuccess {
                assigned_client_id: is_assigned.then_some(&client.connect.credentials.client_id),
                max_packet_bytes: state.limits.packet_bytes.try_into().unwrap_or(u32::MAX),
            });
            Ok(Some((client, slot)))
        }
        Err(refusal) => {
            // The username is not logged, because users sometimes enter the token there.
            warn!(
                event = "client_refused",
                %peer,
                client_id,
                "refused the client {:?} at {peer}: {refusal}",
                client_id.as_deref().unwrap_or_default()
            );
            stream.queue_packet(&ServerPacket::ConnAckFailure(refusal.reason_code()));
            stream.close().await.map(|()| None)
        }
    }
}

async fn read_connect(stream: &mut PacketStream) -> io::Result<Result<Connect, Refusal>> {
    loop {
        match stream.decode_packet(MAX_CONNECT_BYTES) {
            Ok(None) => _ = stream.transfer(true).await?,
            Ok(Some(ClientPacket::Connect(connect))) => return Ok(Ok(*connect)),
            Ok(Some(_)) => unreachable!("the decoder accepts only CONNECT as the first packet"),
            Err(error @ DecodeError::UnsupportedVersion(_)) => {
                return Ok(Err(Refusal::Version(error)));
            }
            Err(error) => return Err(io::Error::new(io::ErrorKind::InvalidData, error)),
        }
    }
}

fn accept_client(
    state: &BrokerState,
    mut connect: Connect,
    peer: SocketAddr,
) -> Result<(Client, ClientSlot<'_>), Refusal> {
    if connect.has_authentication_method {
        return Err(Refusal::AuthenticationMethod);
    }
    let requires_client_id = connect.version == Version::V311 && connect.requests_session;
    match connect.credentials.client_id.len() {
        0 if requires_client_id => return Err(Refusal::ClientIdRequired),
        0 => connect.credentials.client_id = format!("auto-{:016x}", fastrand::u64(..)),
        1..=MAX_NAME_BYTES => {}
        length => return Err(Refusal::ClientIdTooLong(length)),
    }
    let permissions = (state.authenticator)(&connect.credentials).ok_or(Refusal::Login)?;
    let mut client = Client { connect, permissions, peer };
    authorize_will(state, &mut client)?;

    let (principal, client_id) = (client.principal(), client.client_id());
    let slot = state.registry.register(principal, client_id, state.limits.connections);
    let slot = slot.ok_or(Refusal::TooManyConnections)?;
    if client.connect.requests_session {
        warn!(
            event = "session_not_kept",
            principal,
            client_id,
            "the client {client_id:?} of {principal} requests a persistent session, which this \
             broker does not keep; it will miss the messages published while it is disconnected"
        );
    }
    Ok((client, slot))
}

/// Removes the will of `client` unless it may be published.
fn authorize_will(state: &BrokerState, client: &mut Client) -> Result<(), Refusal> {
    let Some(will) = client.connect.will.take() else { return Ok(()) };
    match client.authorize_topic(&will.topic) {
        Authorization::Publish => client.connect.will = Some(will),
        Authorization::Ignore => {}
        Authorization::Discard => {
            let principal = Some(client.principal());
            state.discards.report(DiscardReason::Forbidden, principal, Some(&will.topic));
        }
        Authorization::Disconnect(_) => return Err(Refusal::Will),
    }
    Ok(())
}
