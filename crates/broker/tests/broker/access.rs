//! Authentication and topic permissions.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use reticent_broker::{Broker, Credentials, DiscardReason, Listener};
use rumqttc::ConnectReturnCode::{BadUserNamePassword, NotAuthorized};
use rumqttc::{Connect, Login, QoS};

use crate::fixtures::*;

#[tokio::test]
async fn invalid_login_is_refused_without_eviction() {
    let broker = start_device_broker();
    let mut device = RawClient::connect(&broker, build_device_connect("a")).await;
    for login in [None, Some(Login::new("a", "b-token")), Some(Login::new("a", ""))] {
        let refusal =
            RawClient::try_connect(&broker, Connect { login, ..build_connect("a") }).await.err();
        assert_eq!(refusal, Some(BadUserNamePassword));
    }
    assert!(device.answers_ping().await);
}

#[tokio::test]
async fn forbidden_topic_is_refused_for_message_and_will() {
    let broker = start_device_broker();
    let mut local_client = connect_local(&broker, "#").await;
    for topic in ["up/b", "down/a", "up/a/", "up"] {
        let mut client = RawClient::connect(&broker, build_device_connect("a")).await;
        assert!(!client.publish(topic, "forbidden").await);
        let will = with_will(build_device_connect("a"), topic);
        assert_eq!(RawClient::try_connect(&broker, will).await.err(), Some(NotAuthorized));
    }
    assert!(
        RawClient::connect(&broker, build_device_connect("a"))
            .await
            .publish("up/a", "permitted")
            .await
    );
    assert_eq!(receive_event(&mut local_client).await, live_event("up/a", "permitted"));
    assert_eq!(broker.discards(), [(DiscardReason::Forbidden, 4)].into());
}

#[tokio::test]
async fn wildcard_subscription_is_restricted_to_permissions() {
    let broker = start_device_broker();
    let local_client = connect_local(&broker, "unused").await;
    local_client.publish_retained("down/b", "forbidden");
    let mut device = RawClient::connect(&broker, build_device_connect("a")).await;
    assert!(!device.subscribe("down/b", QoS::AtLeastOnce).await);
    assert!(!device.subscribe("$share/group/down/b", QoS::AtLeastOnce).await);
    assert!(device.subscribe("#", QoS::AtLeastOnce).await);
    local_client.publish("down/b", "forbidden");
    local_client.publish("down/a", "permitted");
    assert_eq!(device.receive_message().await.payload, "permitted");
    assert!(device.answers_ping().await);
}

#[tokio::test]
async fn client_id_is_scoped_to_principal() {
    let broker = start_device_broker();
    let mut first = RawClient::connect(&broker, build_device_connect("a")).await;
    let same_id = Connect { client_id: "a".into(), ..build_device_connect("b") };
    let mut other_principal = RawClient::connect(&broker, same_id).await;
    assert!(first.answers_ping().await);

    let mut second = RawClient::connect(&broker, build_device_connect("a")).await;
    assert_eq!(first.receive().await, None);
    assert!(second.answers_ping().await && other_principal.answers_ping().await);
}

#[tokio::test]
async fn revocation_disconnects_principal_without_will() {
    let revoked = Arc::new(AtomicBool::new(false));
    let authenticator = {
        let revoked = revoked.clone();
        move |credentials: &Credentials| {
            authenticate_device(credentials)
                .filter(|permissions| !(permissions.principal == "a" && revoked.load(SeqCst)))
        }
    };
    let broker = Broker::start([Listener::loopback()], authenticator, UNTHROTTLED).unwrap();
    let mut local_client = connect_local(&broker, "#").await;
    let mut a = RawClient::connect(&broker, with_will(build_device_connect("a"), "up/a")).await;
    let mut b = RawClient::connect(&broker, build_device_connect("b")).await;

    revoked.store(true, SeqCst);
    broker.reauthenticate_clients();
    assert_eq!(a.receive().await, None);
    assert!(RawClient::try_connect(&broker, build_device_connect("a")).await.is_err());
    assert!(b.publish("up/b", "after revocation").await);
    assert_eq!(receive_event(&mut local_client).await, live_event("up/b", "after revocation"));
}
