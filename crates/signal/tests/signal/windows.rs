//! How readings become slices, live and from a table.

use std::f64::consts::TAU;
use std::time::Duration;

use reticent_signal::{LateReading, MAX_OPEN_ROUNDS, Slice, Value, WindowConfig, Windows};

use crate::support::*;

const SECOND: Duration = Duration::from_secs(1);

pub fn build_config(features: &str) -> WindowConfig {
    let features = features.split(',').map(|name| name.parse().unwrap()).collect();
    WindowConfig { features, ..WindowConfig::default() }
}

/// Returns the features of one round of `seconds`, in which `signal` is sampled at `rate` hertz.
pub fn compute_features(
    features: &str,
    seconds: u32,
    rate: u32,
    signal: impl Fn(f64) -> f64,
) -> Vec<f32> {
    let mut windows = Windows::new(SECOND * seconds, [build_config(features)]);
    for sample in 0..seconds * rate {
        windows
            .push(SECOND * sample / rate, &[signal(f64::from(sample) / f64::from(rate)).into()])
            .unwrap();
    }
    windows.close_round(0).values
}

#[test]
fn basic_features_and_names() {
    let values =
        compute_features(
            "last,mean,sd,min,max,rms",
            2,
            1,
            |time| if time == 0.0 { 7.0 } else { -1.0 },
        );
    assert_eq!(values, [-1.0, 3.0, 4.0, -1.0, 7.0, 5.0]);
    let names = Vec::from_iter(
        build_config("last,peak-to-peak,band:0.5-20,bands:2,envelope:1").list_names("x"),
    );
    assert_eq!(
        names.join(" "),
        "x x_peak_to_peak x_band_0.5_20 x_band_1_of_2 x_band_2_of_2 x_envelope_1_of_1"
    );
}

#[test]
fn large_mean_does_not_affect_moments() {
    let values = compute_features("sd,kurtosis", 100, 1, |time| 1e9 + time % 2.0);
    assert!(values[0] == 0.5 && (values[1] + 2.0).abs() < 1e-5, "{values:?}");
}

#[test]
fn band_power_is_independent_of_period() {
    let tones = |time: f64| 1e9 + 2.0 * (TAU * 50.0 * time).sin() + (TAU * 1200.0 * time).sin();
    for seconds in [1, 5] {
        let bands =
            compute_features("band:0-100,band:100-1000,band:1000-5000", seconds, 10_000, tones);
        for (power, expected) in bands.iter().zip([2.0, 0.0, 0.5]) {
            assert!((power - expected).abs() < 1e-3, "{bands:?}");
        }
    }
}

#[test]
fn spike_gives_finite_features() {
    let features = "sd,rms,crest,kurtosis,band:1-40,bands:4,envelope:2,velocity";
    let values = compute_features(features, 1, 100, |time| if time == 0.5 { 1e30 } else { 0.0 });
    assert!(values.iter().all(|value| value.is_finite()), "{values:?}");
}

#[test]
fn last_value_is_held_until_max_age() {
    let mut windows =
        Windows::new(SECOND, [WindowConfig { max_age: SECOND * 3, ..WindowConfig::default() }]);
    windows.push(SECOND * 10, &[5.0.into()]).unwrap();
    let has_values = Vec::from_iter((9..14).map(|round| windows.close_round(round).has_values()));
    assert_eq!(has_values, [false, true, true, true, false]);
}

#[test]
fn unavailable_ends_held_value_and_absent_does_not() {
    let mut windows = Windows::new(
        SECOND,
        vec![WindowConfig { max_age: SECOND * 9, ..WindowConfig::default() }; 2],
    );
    windows.push(SECOND, &[5.0.into(); 2]).unwrap();
    windows.push(SECOND * 2, &[Value::UNAVAILABLE, Value::ABSENT]).unwrap();
    let slices = [1, 2, 3].map(|round| windows.close_round(round).values);
    assert_eq!(format!("{slices:?}"), "[[5.0, 5.0], [NaN, 5.0], [NaN, 5.0]]");
}

#[test]
fn late_reading_is_only_held() {
    let mut windows =
        Windows::new(SECOND, [WindowConfig { max_age: SECOND * 3, ..build_config("last,max") }]);
    windows.close_round(10);
    assert_eq!(windows.push(SECOND * 2, &[1.0.into()]), Err(LateReading));
    assert_eq!(windows.push(SECOND * 10, &[2.0.into()]), Ok(()));
    assert_eq!(format!("{:?}", windows.close_round(11).values), "[2.0, NaN]");
}

#[test]
fn short_round_has_lost_samples() {
    let list_losses = |rate| {
        let mut windows = Windows::new(SECOND, [WindowConfig { rate, ..build_config("mean") }]);
        [(0, 50), (1, 100), (2, 99), (3, 80), (4, 101)].map(|(round, count)| {
            (0..count).for_each(|_| windows.push(SECOND * round, &[1.0.into()]).unwrap());
            windows.close_round(round.into()).lost_samples
        })
    };
    assert_eq!(list_losses(Some(100.0)), [true, false, false, true, false]);
    assert_eq!(list_losses(None), [false, false, false, true, false]);
}

#[test]
fn reported_loss_marks_its_round() {
    let mut windows = Windows::new(SECOND, [build_config("mean")]);
    windows.mark_lost(SECOND);
    windows.push(SECOND, &[1.0.into()]).unwrap();
    assert_eq!(windows.close_round(1), Slice { values: vec![1.0], lost_samples: true });
}

#[test]
fn open_rounds_are_limited() {
    let mut windows = Windows::new(SECOND, [WindowConfig::default()]);
    (0..1000).for_each(|round| windows.push(SECOND * round, &[1.0.into()]).unwrap());
    assert_eq!(windows.unclosed_count(), 1000 - MAX_OPEN_ROUNDS as u64);
    assert!(windows.close_round(999).has_values());
}

#[test]
fn closing_an_earlier_round_reopens_later_ones() {
    let mut windows = Windows::new(SECOND, [WindowConfig::default()]);
    windows.close_round(3600);
    windows.close_round(9);
    windows.push(SECOND * 10, &[1.0.into()]).unwrap();
    assert!(windows.close_round(10).has_values());
}

#[test]
fn table_and_device_give_the_same_slices() {
    let features = "last,mean,sd,kurtosis,band:2-8,bands:3,envelope:2";
    let mut live = Windows::new(SECOND, vec![build_config(features); 2]);
    let mut text = "time,label,d.x,d.y\n".to_owned();
    for sample in 0..60 {
        let millis = 1_767_225_600_400 + sample * 40;
        let (x, y) = (1e9 + (sample as f64).sin(), (sample % 7) as f64);
        live.push(Duration::from_millis(millis), &[x.into(), y.into()]).unwrap();
        text += &format!("{millis},{},{x},{y}\n", if sample < 20 { "still" } else { "moving" });
    }
    let table = read_table(text, &format!("--period 1s --features {features}"));

    assert_eq!(
        (table.start, &table.rounds[..]),
        ("2026-01-01T00:00Z".parse().ok(), &[0, 1, 2][..])
    );
    for (row, round) in table.values.outer_iter().zip(1_767_225_600..) {
        assert_eq!(row.to_vec(), live.close_round(round).values);
    }
    assert_eq!(format_classes(&table), "still moving moving");
}
