//! One connection to a broker: TCP, TLS and rumqttc's codec.
//!
//! rumqttc's event loop is not used, because its socket is private and a [`Meter`] must read it.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use rumqttc::{Codec, Packet};
use tokio::net::{TcpSocket, TcpStream, lookup_host};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_util::codec::Framed;
use tokio_util::either::Either;

use super::address::Address;
use super::error::ConnectionError;
use super::meter::{Meter, SocketCounter};
use super::options::Options;

/// Applies separately to the TCP handshake, the TLS handshake and each write.
const IO_TIMEOUT: Duration = Duration::from_secs(30);
/// The kernel closes a connection whose data has been unacknowledged for this long.
#[cfg(target_os = "linux")]
const TCP_USER_TIMEOUT: Duration = Duration::from_secs(60);
/// The codec fails on a packet above its limit, and a retained packet would repeat that failure on
/// every connection. So the codec gets MQTT's limit, and the driver applies `max_packet_bytes`.
const PROTOCOL_MAX_BYTES: usize = (1 << 28) - 1;

/// Completes the TCP and TLS handshakes with the broker, and closes the connection without sending
/// a CONNECT. It therefore cannot displace a client that is logged in.
pub async fn probe_transport(options: &Options) -> anyhow::Result<()> {
    Transport::open(&options.address, options.build_tls_connector()?.as_ref(), None).await?;
    Ok(())
}

pub struct Transport {
    packets: Framed<Either<TcpStream, Box<TlsStream<TcpStream>>>, Codec>,
    counter: Option<SocketCounter>,
}

impl Transport {
    pub async fn open(
        address: &Address,
        tls: Option<&TlsConnector>,
        meter: Option<&Meter>,
    ) -> Result<Self, ConnectionError> {
        let (stream, counter) = timeout(IO_TIMEOUT, connect_tcp(address, meter)).await??;
        let stream = match tls {
            Some(tls) => {
                let name = ServerName::try_from(address.host.clone()).map_err(io::Error::other)?;
                let handshake = timeout(IO_TIMEOUT, tls.connect(name, stream)).await?;
                Either::Right(Box::new(handshake.map_err(ConnectionError::Tls)?))
            }
            None => Either::Left(stream),
        };
        let codec =
            Codec { max_incoming_size: PROTOCOL_MAX_BYTES, max_outgoing_size: PROTOCOL_MAX_BYTES };
        Ok(Self { packets: Framed::new(stream, codec), counter })
    }

    pub async fn send(&mut self, packet: Packet) -> Result<(), ConnectionError> {
        timeout(IO_TIMEOUT, self.packets.send(packet)).await??;
        self.counter.iter_mut().for_each(SocketCounter::update_meter);
        Ok(())
    }

    /// Cancel-safe.
    pub async fn receive(&mut self) -> Result<Packet, ConnectionError> {
        let packet = self.packets.next().await.ok_or(ConnectionError::Closed)??;
        self.counter.iter_mut().for_each(SocketCounter::update_meter);
        Ok(packet)
    }
}

/// Tries each IP address of the host in order.
async fn connect_tcp(
    address: &Address,
    meter: Option<&Meter>,
) -> io::Result<(TcpStream, Option<SocketCounter>)> {
    if let Some(meter) = meter
        && address.host.parse::<IpAddr>().is_err()
    {
        meter.count_dns_lookup();
    }
    let mut last_error = io::Error::other(format!("{} has no IP address", address.host));
    for peer in lookup_host((address.host.as_str(), address.port)).await? {
        let attempt = async {
            let socket = if peer.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            let counter = meter.map(|meter| meter.attach_socket(&socket, peer)).transpose()?;
            socket.set_nodelay(true)?;
            #[cfg(target_os = "linux")]
            socket2::SockRef::from(&socket).set_tcp_user_timeout(Some(TCP_USER_TIMEOUT))?;
            Ok((socket.connect(peer).await?, counter))
        };
        match attempt.await {
            Ok(connection) => return Ok(connection),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}
