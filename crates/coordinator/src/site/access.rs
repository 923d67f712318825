//! Maps tokens to the fleets and topics that they reach.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, PoisonError, RwLock};

use reticent_broker::token::TokenHash;
use reticent_broker::{Credentials, Permissions};
use reticent_protocol::{Name, Topics};
use reticent_service::Secret;

use super::{Member, Role};

/// The fleets that an application reaches.
#[derive(Clone, Debug, PartialEq)]
pub enum Scope {
    All,
    Fleets(BTreeSet<Name>),
}

impl Scope {
    pub fn contains(&self, fleet: &Name) -> bool {
        match self {
            Scope::All => true,
            Scope::Fleets(fleets) => fleets.contains(fleet),
        }
    }
}

/// A fleet, or `None` for all fleets.
type Group = Option<Name>;

/// The members of every fleet. Clones share the same state.
#[derive(Clone, Debug)]
pub struct AccessControl {
    /// The members of this fleet are logged without its name.
    own_fleet: Name,
    index: Arc<RwLock<Index>>,
}

#[derive(Debug, Default)]
struct Index {
    /// A lookup's duration reveals at most a part of a hash, from which no token can be derived.
    by_token: HashMap<TokenHash, BTreeMap<Group, (Name, Role)>>,
    tokens_by_group: HashMap<Group, Vec<TokenHash>>,
}

impl AccessControl {
    pub fn new(own_fleet: Name) -> Self {
        AccessControl { own_fleet, index: Arc::default() }
    }

    /// Replaces the members of `fleet`, or with `None` the applications of all fleets.
    pub fn set_members(&self, fleet: Option<&Name>, members: BTreeMap<Name, Member>) {
        let Index { by_token, tokens_by_group } =
            &mut *self.index.write().unwrap_or_else(PoisonError::into_inner);
        let group = fleet.cloned();
        let tokens = tokens_by_group.entry(group.clone()).or_default();
        for token_hash in tokens.drain(..) {
            if let Some(mut grants) = by_token.remove(&token_hash) {
                grants.remove(&group);
                by_token.extend((!grants.is_empty()).then_some((token_hash, grants)));
            }
        }
        for (name, Member { role, token_hash }) in members {
            tokens.push(token_hash.clone());
            by_token.entry(token_hash).or_default().insert(group.clone(), (name, role));
        }
    }

    fn list_grants(&self, token: &Secret) -> BTreeMap<Group, (Name, Role)> {
        let index = self.index.read().unwrap_or_else(PoisonError::into_inner);
        index.by_token.get(&TokenHash::from_token(token)).cloned().unwrap_or_default()
    }

    /// Returns the permissions of an MQTT client. A device's topics are derived from its name, so
    /// the topic of a message authenticates its sender.
    pub fn authenticate(&self, credentials: &Credentials) -> Option<Permissions> {
        let login = credentials.login.as_ref()?;
        let mut grants = self.list_grants(&login.password);
        grants.retain(|_, (name, _)| name.as_str() == login.username);
        let principal = match grants.keys().next()? {
            Some(fleet) if *fleet != self.own_fleet => format!("{fleet}/{}", login.username),
            _ => login.username.clone(),
        };
        let (mut publish, mut subscribe) = (Vec::new(), Vec::new());
        for (group, (name, role)) in grants {
            let topics = Topics(group.clone().unwrap_or(self.own_fleet.clone()));
            let (writable, readable) = list_topics(&topics, &name, role);
            let to_filter = |topic: String| match group {
                Some(_) => topic,
                None => topic.replacen(topics.0.as_str(), "+", 1),
            };
            publish.push(to_filter(writable));
            subscribe.extend(readable.into_iter().map(to_filter));
        }
        Some(Permissions { principal, publish, subscribe })
    }

    /// Returns `None` unless `token` belongs to an application.
    pub fn find_scope(&self, token: &Secret) -> Option<Scope> {
        let mut grants = self.list_grants(token);
        grants.retain(|_, (_, role)| *role == Role::Application);
        grants.keys().next()?;
        Some(grants.into_keys().collect::<Option<_>>().map_or(Scope::All, Scope::Fleets))
    }
}

/// Returns the topic that a member may publish to, and those that it may subscribe to.
fn list_topics(topics: &Topics, name: &Name, role: Role) -> (String, Vec<String>) {
    match role {
        Role::Device => (topics.uplink(name), vec![topics.downlink(name)]),
        Role::Application => (
            topics.labels(),
            vec![
                topics.predictions(),
                topics.status(),
                topics.alerts(),
                topics.labels_stored(),
                topics.labels_refused(),
            ],
        ),
    }
}
