//! Runs the target that `FUZZ_TARGET` names. `tests/fuzz` builds this with coverage.
#![no_main]

use std::sync::LazyLock;

use sotto::fuzzing::TARGETS;

/// It also puts the target's example into the corpus, which is the working folder.
static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_TARGET").expect("set FUZZ_TARGET");
    let (_, run, example) = TARGETS.into_iter().find(|(name, ..)| *name == wanted).expect("there is no such target");
    std::fs::write("example", example).expect("cannot write to the corpus");
    run
});

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&TARGET); }, |input: &[u8]| TARGET(input));
