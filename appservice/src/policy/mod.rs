//! Sotto's decisions, as pure functions. A stage reads the facts, asks here, and writes the effects.

pub mod next_step;
pub mod presentation;
