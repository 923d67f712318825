//! The server side of the control socket. [`crate::api::Client`] describes the protocol.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::serve::Listener;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::block_in_place;

use super::context::SiteContext;
use crate::api::{
    self, ApiError, Command, Endpoint, Reply, Request, RequestReceiver, RequestSender, Response,
    SiteCommand, SiteRequest, SocketPath,
};
use crate::site::{STATE_DIRECTORY, Scope};

/// Dropping this removes the socket file, so that new commands wait for the site's lock.
pub struct ControlSocket(SocketPath);

impl ControlSocket {
    /// Returns the socket, and the commands that it receives for the supervisor. The caller must
    /// hold the site's lock, which makes any existing socket file stale.
    pub fn listen(context: Arc<SiteContext>) -> Result<(Self, RequestReceiver<SiteCommand>)> {
        let site = &context.site;
        let bind = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(site.directory.join(STATE_DIRECTORY))?;
            let path = SocketPath::new(site)?;
            _ = fs::remove_file(&path);
            UnixListener::bind(&path).map(|listener| (path, listener))
        };
        let (path, mut listener) = bind().with_context(|| {
            format!("cannot create the control socket of {}", site.directory.display())
        })?;
        let (supervisor, commands) = api::create_request_channel();
        tokio::spawn(async move {
            loop {
                let (stream, _) = Listener::accept(&mut listener).await;
                tokio::spawn(serve_connection(stream, context.clone(), supervisor.clone()));
            }
        });
        Ok((ControlSocket(path), commands))
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

async fn serve_connection(
    mut stream: UnixStream,
    context: Arc<SiteContext>,
    supervisor: RequestSender<SiteCommand>,
) -> Result<()> {
    let (reader, mut writer) = stream.split();
    let mut lines = BufReader::new(reader).lines();
    while let Some(line) = lines.next_line().await? {
        let reply = handle_request(serde_json::from_str(&line)?, &context, &supervisor).await;
        writer.write_all((serde_json::to_string(&reply)? + "\n").as_bytes()).await?;
    }
    Ok(())
}

async fn handle_request(
    request: SiteRequest,
    context: &SiteContext,
    supervisor: &RequestSender<SiteCommand>,
) -> Reply {
    let fleets = &context.fleets;
    match request {
        SiteRequest::Fleet(fleet, request) => {
            let endpoint = fleets.find(&fleet).ok_or_else(|| {
                ApiError::Unavailable(format!(
                    "the daemon does not serve {fleet}; run `coordinator fleet DIR restart {fleet}`"
                ))
            })?;
            endpoint.into_sender()?.send(request).await
        }
        SiteRequest::Flush(fleet) => match fleets.find(&fleet) {
            Some(Endpoint::Running(sender)) => sender.send(Request::Command(Command::Flush)).await,
            _ => Ok(block_in_place(|| context.lock.flush_fleet(&fleet)).map(|()| Response::Empty)?),
        },
        SiteRequest::Overview => {
            Ok(Response::Overview(fleets.collect_statuses(&Scope::All).await.into_iter().collect()))
        }
        SiteRequest::ReloadMembers(groups) => {
            let results =
                Vec::from_iter(groups.iter().map(|fleet| context.load_members(fleet.as_ref())));
            context.reauthenticate_clients();
            Ok(results.into_iter().collect::<Result<()>>().map(|()| Response::Empty)?)
        }
        SiteRequest::Command(command) => supervisor.send(command).await,
    }
}
