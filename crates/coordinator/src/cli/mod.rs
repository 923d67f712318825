//! The subcommands that create, run and administer a site.

pub mod backup;
pub mod class;
pub mod data;
pub mod enroll;
pub mod export;
mod files;
pub mod fleet;
mod fleet_option;
pub mod init;
pub mod label;
pub mod member_files;
pub mod recall;
pub mod reissue;
pub mod revoke;
pub mod rollback;
mod seed;
pub mod serve;
pub mod settings;
pub mod status;
mod warm_start;
