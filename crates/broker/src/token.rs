//! Random tokens for clients, and the hashes that the coordinator stores instead of them.
//!
//! A token has 256 random bits, so a plain SHA-256 is as hard to reverse as a slow password hash.

use std::fmt;
use std::str::FromStr;

use reticent_service::Secret;
use ring::digest::{SHA256, digest};
use ring::rand::{SystemRandom, generate as random};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

/// The operating system did not provide random bytes.
#[derive(Debug, thiserror::Error)]
#[error("the system's random number generator is unavailable")]
pub struct RandomSourceError;

/// Returns a new token: 64 hexadecimal digits.
pub fn generate() -> Result<Secret, RandomSourceError> {
    let bytes: [u8; 32] = random(&SystemRandom::new()).or(Err(RandomSourceError))?.expose();
    Ok(hex::encode(bytes).into())
}

/// The SHA-256 hash of a token. Its text form is hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TokenHash(#[serde(with = "hex")] [u8; 32]);

impl TokenHash {
    /// Hashes `token`.
    pub fn from_token(token: &Secret) -> Self {
        let mut hash = [0; 32];
        hash.copy_from_slice(digest(&SHA256, token.expose().as_bytes()).as_ref());
        Self(hash)
    }

    /// Returns whether this is the hash of `token`. The comparison takes constant time.
    pub fn verifies(&self, token: &Secret) -> bool {
        self.0.ct_eq(&Self::from_token(token).0).into()
    }
}

impl fmt::Display for TokenHash {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}

impl FromStr for TokenHash {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        hex::FromHex::from_hex(text).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hash_verifies_only_its_token() {
        let token = generate().unwrap();
        let stored: TokenHash = TokenHash::from_token(&token).to_string().parse().unwrap();
        assert!(stored.verifies(&token));
        assert!(!stored.verifies(&generate().unwrap()));
        assert!(!stored.verifies(&stored.to_string().into()));
    }

    #[test]
    fn hash_is_hexadecimal_sha_256() {
        assert_eq!(
            TokenHash::from_token(&"abc".into()).to_string(),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
        );
    }
}
