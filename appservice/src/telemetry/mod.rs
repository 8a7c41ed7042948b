//! What an operator sees: audit records and metrics, both free of content.

pub mod audit;
mod metrics;

pub use metrics::Metrics;
