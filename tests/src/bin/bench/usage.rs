//! Times, and what Linux says a process has used.

use std::{fs, time::Duration};

use tokio::time::{Instant, sleep};

pub fn millis(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}

pub fn percentile(times: &mut [f64], percent: usize) -> f64 {
    times.sort_by(f64::total_cmp);
    times[(times.len() * percent).div_ceil(100) - 1]
}

pub fn cpu_millis(processes: &[u32]) -> f64 {
    let ticks = |process: &u32| {
        let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
        stat.rsplit(')')
            .next()
            .unwrap()
            .split(' ')
            .skip(12)
            .take(2)
            .map(|ticks| ticks.parse::<f64>().unwrap())
            .sum::<f64>()
    };
    processes.iter().map(ticks).sum::<f64>() * 10.0
}

/// `field` is `VmRSS` for now, or `VmHWM` for the peak.
pub fn mebibytes(processes: &[u32], field: &str) -> f64 {
    let kibibytes = |process: &u32| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        status.split(field).nth(1).unwrap().split_whitespace().nth(1).unwrap().parse::<f64>().unwrap()
    };
    processes.iter().map(kibibytes).sum::<f64>() / 1024.0
}

/// Waits until the processes have finished their background work.
pub async fn quiet(processes: &[u32]) {
    let mut before = f64::MIN;
    while cpu_millis(processes) - std::mem::replace(&mut before, cpu_millis(processes)) > 60.0 {
        sleep(Duration::from_millis(2_500)).await;
    }
}
