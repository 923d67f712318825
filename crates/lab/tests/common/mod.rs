use reticent_fusion::Prediction;
use reticent_lab::{Report, Scenario, SimulatedDevices, SimulationConfig};
use reticent_signal::Table;

/// Replays `table`, and returns the report and every prediction.
pub fn run_simulation(table: &Table, config: SimulationConfig) -> (Report, Vec<Prediction>) {
    let scenario = Scenario::new(table, config).expect("a valid scenario");
    let mut devices = SimulatedDevices::new(&scenario);
    devices.predictions = Some(Vec::new());
    let report =
        scenario.replay(scenario.train_first_model(), &mut devices, |_, _| {}).expect("a replay");
    (report, devices.predictions.unwrap_or_default())
}
