//! Authentication and topic permissions.

use reticent_service::mqtt::Login;

use crate::topic;

/// The identity that a client presents in its CONNECT.
#[derive(Clone, Debug)]
pub struct Credentials {
    /// Chosen by the client, so it is not authenticated. It may be empty.
    pub client_id: String,
    /// `None` if the client sent neither a username nor a password.
    pub login: Option<Login>,
}

/// The topics that an authenticated client may use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Permissions {
    /// The authenticated name. Traffic counts and client ids are scoped to it.
    pub principal: String,
    /// Filters for the topics that it may publish to, including with a will.
    pub publish: Vec<String>,
    /// Filters for the topics that it may receive.
    pub subscribe: Vec<String>,
}

/// Returns a client's permissions, or `None` to refuse it. It runs on the network tasks, so it must
/// not block.
pub trait Authenticator: Fn(&Credentials) -> Option<Permissions> + Send + Sync + 'static {}

impl<F: Fn(&Credentials) -> Option<Permissions> + Send + Sync + 'static> Authenticator for F {}

/// An [`Authenticator`] that permits every topic to every client. The principal is the client id.
pub fn allow_all(credentials: &Credentials) -> Option<Permissions> {
    let all_topics = vec!["#".to_owned()];
    let principal = credentials.client_id.clone();
    Some(Permissions { principal, publish: all_topics.clone(), subscribe: all_topics })
}

impl Permissions {
    pub(crate) fn may_publish(&self, topic: &str) -> bool {
        self.publish.iter().any(|allowed| topic::covers(allowed, topic))
    }

    /// Returns filters for the topics that match `requested` and may be received. No returned
    /// filter covers another.
    pub(crate) fn restrict_filter(&self, requested: &str) -> Vec<String> {
        let intersections =
            self.subscribe.iter().filter_map(|allowed| topic::intersect(allowed, requested));
        let mut filters: Vec<String> = Vec::new();
        for candidate in intersections {
            if !filters.iter().any(|filter| topic::covers(filter, &candidate)) {
                filters.retain(|filter| !topic::covers(&candidate, filter));
                filters.push(candidate);
            }
        }
        filters
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restricted_filters_have_no_redundancy() {
        let subscribe = ["a/b", "a/+", "a/c", "x/y"].map(String::from).to_vec();
        let permissions = Permissions { principal: "app".into(), publish: Vec::new(), subscribe };
        assert_eq!(permissions.restrict_filter("#"), ["a/+", "x/y"]);
        assert_eq!(permissions.restrict_filter("+/b"), ["a/b"]);
        assert!(permissions.restrict_filter("z/#").is_empty());
    }
}
