use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use reticent_protocol::{UplinkMessage, encode};

use super::*;

const START: i64 = 1_800_000_000;
const HOUR: i64 = 3_600;
const DAY: i64 = 24 * HOUR;
const YEAR: i64 = 365 * DAY;

fn to_duration(seconds: i64) -> Duration {
    Duration::from_secs(seconds as u64)
}

/// A coordinator whose wall clock is off by `error`. All times are in whole seconds.
struct Coordinator {
    clock: FleetClock,
    real_time: i64,
    error: i64,
}

impl Coordinator {
    fn start(error: i64) -> Self {
        let mut coordinator = Coordinator { clock: FleetClock::default(), real_time: START, error };
        coordinator.run(0);
        coordinator
    }

    /// A coordinator that has run with a correct clock for 1,000 s, after a restart.
    fn resume() -> Self {
        let mut coordinator = Coordinator::start(0);
        coordinator.run(1_000);
        coordinator.restart(10, 0);
        coordinator.run(1_000);
        coordinator
    }

    /// Lets `seconds` pass, and returns the fleet time.
    fn run(&mut self, seconds: i64) -> i64 {
        self.real_time += seconds;
        let [steady, wall] = [self.real_time, self.real_time + self.error].map(to_duration);
        self.clock.now(steady, wall).as_secs() as i64
    }

    fn set_error(&mut self, error: i64) -> i64 {
        self.error = error;
        self.run(0)
    }

    fn restart(&mut self, downtime: i64, error: i64) -> i64 {
        let stored = serde_json::to_string(&self.clock).unwrap();
        (self.clock, self.error) = (serde_json::from_str(&stored).unwrap(), error);
        self.run(downtime)
    }

    fn handle_claim(&mut self, fleet_time: i64, synchronized_at: Option<i64>) -> i64 {
        let claim = ClockClaim {
            device_time: Duration::ZERO,
            fleet_time: to_duration(fleet_time),
            synchronized_at: synchronized_at.map(to_duration),
        };
        self.clock.handle_uplink(&encode(&UplinkMessage::ClockClaim(claim))).as_secs() as i64
    }

    fn to_wall(&self, fleet_time: i64) -> i64 {
        self.clock.to_wall_time(to_duration(fleet_time)).as_second()
    }

    fn to_fleet(&self, wall: i64) -> i64 {
        self.clock.to_fleet_time(Timestamp::from_second(wall).unwrap()).as_secs() as i64
    }

    /// The fleet seconds that a label from `start` until now covers.
    fn resolve_from(&self, start: Duration) -> Vec<i64> {
        let ranges = self.clock.resolve_span(start..self.clock.latest).into_iter();
        let seconds = ranges.flat_map(|range| range.start.as_secs()..range.end.as_secs());
        seconds.take(100_000).map(|second| second as i64).collect()
    }

    fn resolve_last(&self, seconds: i64) -> Vec<i64> {
        self.resolve_from(self.clock.subtract_elapsed(self.clock.latest, to_duration(seconds)))
    }

    /// Runs for `seconds`, and returns the fleet time at the start of each.
    fn record(&mut self, seconds: i64) -> Vec<i64> {
        (0..seconds).map(|_| self.run(1) - 1).collect()
    }
}

#[test]
fn backward_step_becomes_lead() {
    let mut coordinator = Coordinator::resume();
    let step_time = coordinator.set_error(-600);
    assert_eq!(coordinator.run(20), coordinator.real_time);
    assert_eq!(coordinator.to_wall(step_time - 5), step_time - 5);
    assert_eq!(coordinator.to_wall(step_time + 5), step_time + 5 - 600);
    assert_eq!(coordinator.to_fleet(step_time + 5 - 600), step_time + 5);
    assert_eq!(coordinator.to_fleet(step_time - 700), step_time - 700);
    assert_eq!(coordinator.set_error(DAY), coordinator.real_time + DAY);
    assert_eq!(coordinator.clock.lead(), Duration::ZERO);
}

#[test]
fn only_jumps_are_broadcast() {
    let mut coordinator = Coordinator::resume();
    let is_broadcast = [0, -600, 0, 10, 10].map(|error| {
        coordinator.set_error(error);
        coordinator.clock.poll_broadcast().is_some()
    });
    assert_eq!(is_broadcast, [false, false, false, true, false]);
}

#[test]
fn large_step_needs_confirmation() {
    let mut coordinator = Coordinator::resume();
    assert_eq!(coordinator.set_error(72 * YEAR), coordinator.real_time);
    assert_eq!(coordinator.run(599), coordinator.real_time);
    let wall = coordinator.real_time + 72 * YEAR;
    assert_eq!(coordinator.to_fleet(wall - 9), coordinator.real_time - 9);
    assert_eq!(coordinator.to_fleet(coordinator.real_time - 9), coordinator.real_time - 9);
    assert_eq!(coordinator.run(1), coordinator.real_time + 72 * YEAR);
}

#[test]
fn reverted_step_maps_real_time_to_recorded_rounds() {
    let errors = [45, 600, DAY, 30 * DAY, YEAR, 72 * YEAR, -45, -600, -DAY, -YEAR, -START];
    for (error, duration) in errors.into_iter().flat_map(|error| [(error, 30), (error, 900)]) {
        let mut coordinator = Coordinator::resume();
        let start = coordinator.real_time;
        let mut recorded = coordinator.record(20);
        for (error, duration) in [(error, duration), (0, 15)] {
            coordinator.set_error(error);
            recorded.extend(coordinator.record(duration));
        }
        // The second in which a confirmed step is applied belongs to neither side.
        let is_close = |actual: Vec<i64>| {
            actual.len() == recorded.len()
                && actual.iter().zip(&recorded).filter(|(left, right)| left != right).count() <= 1
        };
        let from = to_duration(coordinator.to_fleet(start));
        assert!(is_close(coordinator.resolve_from(from)), "{error} {duration}");
        assert!(is_close(coordinator.resolve_last(recorded.len() as i64)), "{error} {duration}");
        assert_eq!(coordinator.to_fleet(start + 30), recorded[30], "{error} {duration}");
        assert_eq!(coordinator.to_wall(recorded[30]), start + 30, "{error} {duration}");
        let next_month = coordinator.to_fleet(coordinator.real_time + 29 * DAY);
        assert!(next_month > coordinator.run(0) + DAY, "{error} {duration}");
    }
}

#[test]
fn recent_span_includes_rounds_before_jump() {
    let mut coordinator = Coordinator::resume();
    let mut recorded = coordinator.record(20);
    coordinator.set_error(DAY);
    recorded.extend(coordinator.record(10));
    let resolved = coordinator.resolve_last(30);
    assert!(resolved.len() == 50 && recorded.iter().all(|second| resolved.contains(second)));
}

#[test]
fn start_in_future_is_reverted() {
    for is_fixed_by_restart in [false, true] {
        let mut coordinator = Coordinator::resume();
        let start = coordinator.real_time - 10;
        coordinator.restart(5, 72 * YEAR);
        let recorded = coordinator.record(30);
        match is_fixed_by_restart {
            true => coordinator.restart(0, 0),
            false => coordinator.set_error(0),
        };
        let resolved = coordinator.resolve_from(to_duration(coordinator.to_fleet(start)));
        assert_eq!(resolved, Vec::from_iter((start..start + 15).chain(recorded)));
    }
}

#[test]
fn repeated_start_in_future_does_not_accumulate() {
    let mut coordinator = Coordinator::resume();
    for _ in 0..10 {
        coordinator.restart(5, 72 * YEAR - HOUR);
        coordinator.restart(5, 72 * YEAR);
        coordinator.restart(5, 0);
    }
    assert!(coordinator.run(0) < START + 73 * YEAR);
}

#[test]
fn first_start_with_wrong_clock_is_corrected() {
    let mut coordinator = Coordinator::start(40 - START);
    assert_eq!(coordinator.set_error(0), START);

    let mut coordinator = Coordinator::start(72 * YEAR);
    let recorded = coordinator.record(30);
    coordinator.set_error(0);
    for wait in [0, 600] {
        coordinator.run(wait);
        assert_eq!(coordinator.to_fleet(START + 5), recorded[5]);
    }
    assert_eq!(coordinator.to_wall(recorded[5]), START + 5);
}

#[test]
fn stale_start_follows_device_then_ntp() {
    for error in [-2 * HOUR, -2 * HOUR - 25, 40 - START] {
        let mut coordinator = Coordinator::resume();
        let stop_time = coordinator.real_time;
        assert_eq!(coordinator.restart(2 * HOUR, error), stop_time);
        let now = coordinator.real_time;
        assert_eq!(coordinator.handle_claim(now, Some(stop_time - 100)), now);
        for is_corrected in [false, true] {
            if is_corrected {
                assert_eq!(coordinator.set_error(0), now);
            }
            assert_eq!(coordinator.to_fleet(now - HOUR), now - HOUR, "{error}");
            assert_eq!(coordinator.to_fleet(now), now, "{error}");
            assert_eq!(coordinator.to_wall(now - HOUR), now - HOUR, "{error}");
        }
        assert!(coordinator.clock.segments.is_empty());
    }
}

#[test]
fn stale_run_leaves_no_lead_after_restart() {
    let mut coordinator = Coordinator::resume();
    coordinator.restart(60, 40 - START);
    coordinator.run(100);
    assert_eq!(coordinator.restart(60, 0), coordinator.real_time);
}

#[test]
fn implausible_claims_are_rejected() {
    let mut coordinator = Coordinator::resume();
    let now = coordinator.real_time;
    assert_eq!(coordinator.handle_claim(now + 60, Some(now - 600)), now);
    assert_eq!(coordinator.handle_claim(now - 60, None), now);
    assert_eq!(coordinator.handle_claim(i64::MAX, None), now);
    assert_eq!(coordinator.handle_claim(now + YEAR + DAY, None), now + YEAR + DAY);
    assert_eq!(coordinator.handle_claim(now + 2 * (YEAR + DAY), None), now + YEAR + DAY);
}

#[test]
fn random_steps_keep_time_monotonic_and_labels_bounded() {
    let errors = [0, 0, 3, -30, 600, -600, -2 * HOUR, DAY, -YEAR, YEAR, 72 * YEAR, 40 - START];
    for seed in 0..2_000 {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut coordinator = Coordinator::resume();
        let mut previous = coordinator.run(0);
        for _ in 0..12 {
            let error = errors[rng.random_range(0..errors.len())];
            match rng.random_range(0..5) {
                0 => coordinator.restart(rng.random_range(0..3 * HOUR), error),
                1 => coordinator.handle_claim(previous + rng.random_range(0..HOUR), None),
                _ => coordinator.set_error(error),
            };
            let elapsed = rng.random_range(1..900);
            coordinator.run(elapsed);
            let recorded = coordinator.record(5);
            assert!(recorded[0] >= previous + elapsed, "seed {seed}");
            previous = coordinator.run(0);
            let resolved = coordinator.resolve_last(60);
            assert!(resolved.len() <= 120 && resolved.contains(&recorded[4]), "seed {seed}");
            assert_eq!(
                coordinator.to_fleet(coordinator.to_wall(previous)),
                previous,
                "seed {seed}"
            );
        }
    }
}
