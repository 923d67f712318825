//! Vibration features of a simulated bearing fault, against values computed with SciPy.
//!
//! The spectral references sum `scipy.signal.periodogram(x, window="hann")`. The envelope is
//! `abs(hilbert(sosfiltfilt(butter(8, 1024, "highpass", fs=8192, output="sos"), x)))`.

use std::f64::consts::{PI, TAU};

use crate::windows::compute_features;

/// Gravity, two shaft harmonics, a chirp, and a 2.9 kHz resonance that is excited at 87 Hz.
fn compute_acceleration(time: f64) -> f64 {
    let sine = |frequency: f64| (TAU * frequency * time).sin();
    let impacts = 3.0 * (PI * 87.0 * time).sin().powi(8) * sine(2_900.0);
    9.8 + 2.0 * sine(30.0) + 0.5 * (TAU * 60.0 * time).cos() + 0.3 * sine(410.0 * time) + impacts
}

#[track_caller]
fn assert_features(features: &str, expected: &[f32], tolerance: f32) {
    let values = compute_features(features, 1, 8_192, compute_acceleration);
    let is_close =
        values.iter().zip(expected).all(|(value, expected)| (value - expected).abs() < tolerance);
    assert!(
        is_close && values.len() == expected.len(),
        "{features}: {values:?}, expected {expected:?}"
    );
}

#[test]
fn moments_match_scipy() {
    assert_features(
        "peak-to-peak,crest,skewness,kurtosis",
        &[10.299_719, 3.168_437, -0.278_868, -0.418_894],
        1e-5,
    );
}

#[test]
fn velocity_matches_scipy() {
    assert_features("velocity", &[7.565_791], 1e-3);
}

#[test]
fn automatic_bands_match_scipy() {
    assert_features("bands:3", &[0.327_36, -1.437_89, -0.049_53], 5e-3);
}

#[test]
fn envelope_bands_match_scipy() {
    assert_features("envelope:80-95", &[0.861_324], 1e-3);
    let bands = compute_features("envelope:3", 1, 8_192, compute_acceleration);
    // The first band has no signal, so only its order of magnitude is defined.
    assert!(
        bands[0] < -5.0 && (bands[1] + 0.064_83).abs() < 1e-3 && (bands[2] + 0.632_30).abs() < 1e-3,
        "{bands:?}"
    );
}
