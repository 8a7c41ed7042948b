//! Moments that no wire shows, at which a test can stop a debug build. A release build has none.

/// Never returns if `SOTTO_FAIL_POINTS` lists `name`, so that the test can kill the process there.
/// Listed as `name=panic`, it panics the first time that it is reached, and as `name=always-panic` every time.
#[cfg(debug_assertions)]
pub async fn fail_point(name: &str) {
    use std::sync::atomic::{AtomicBool, Ordering};

    static HAS_PANICKED: AtomicBool = AtomicBool::new(false);
    let armed = std::env::var("SOTTO_FAIL_POINTS").unwrap_or_default();
    match armed.split(',').find_map(|armed| armed.strip_prefix(name)) {
        Some("") => {
            eprintln!("stopped at the fail point {name}");
            std::future::pending().await
        }
        Some("=panic") => assert!(HAS_PANICKED.swap(true, Ordering::Relaxed)),
        Some(how) => assert_ne!(how, "=always-panic"),
        None => {}
    }
}

/// Does nothing.
#[cfg(not(debug_assertions))]
#[inline(always)]
pub async fn fail_point(_: &str) {}
