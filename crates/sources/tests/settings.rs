//! Validation of `[[source]]` tables.

use reticent_sources::{SourceSettings, collect_feature_names};

#[derive(Debug, PartialEq, serde::Deserialize, serde::Serialize)]
struct Settings {
    source: Vec<SourceSettings>,
}

fn parse_feature_names(text: &str) -> Result<Vec<String>, String> {
    let settings: Settings = toml::from_str(text).map_err(|error| error.message().to_owned())?;
    collect_feature_names(&settings.source).map_err(|error| error.to_string())
}

#[test]
fn documented_examples_round_trip() {
    let manual = include_str!("../../../docs/sources.md");
    let examples = manual.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next());
    let examples: String = examples.collect();
    assert_eq!(parse_feature_names(&examples).unwrap()[..2], ["temperature", "humidity"]);
    let settings: Settings = toml::from_str(&examples).unwrap();
    let restored: Settings = toml::from_str(&toml::to_string(&settings).unwrap()).unwrap();
    // A sentinel is held as NaN, which `==` never matches.
    assert_eq!(format!("{restored:#?}"), format!("{settings:#?}"));
}

#[test]
fn invalid_settings_name_the_cause() {
    for (keys, cause) in [
        ("fields = ['x']", "exactly one of"),
        ("stdin = true, file = 'a', fields = ['x']", "exactly one of"),
        ("stdin = true, feilds = ['x']", "unknown field `feilds`"),
        ("stdin = true, fields = [{ name = 'x', pth = 'y' }]", "unknown field `pth`"),
        ("stdin = true, fields = [1]", "a name, or a table"),
        ("stdin = true, fields = [{ path = 'x' }]", "needs a `name`"),
        ("stdin = true, fields = ['_', 't'], time = 't'", "at least one value"),
        ("stdin = true, fields = ['x', 'x']", "two features are named `x`"),
        ("stdin = true, fields = ['x'], baud = 9600", "`baud` needs `serial`"),
        ("stdin = true, fields = ['x'], features = ['std']", "`std` is not a feature"),
        ("stdin = true, fields = ['x'], features = []", "`features` is empty"),
        ("stdin = true, fields = ['x'], rate = 0", "`rate` must be above zero"),
        ("stdin = true, fields = ['x'], rate = 100, features = ['band:60-90']", "half of `rate`"),
        ("stdin = true, fields = ['x'], max_age = 5", "a length of time"),
        ("stdin = true, fields = ['x'] }, { stdin = true, fields = ['y']", "only one can read"),
        ("mqtt = 'mqtt://localhost', fields = ['x']", "the field `x` needs a `topic`"),
        ("mqtt = 'mqtt://localhost', topic = 'a/#', fields = ['x']", "one whole topic"),
        ("mqtt = 'mqtt://localhost', username = 'me'", "`username` needs `password_file`"),
        ("mqtt = 'mqtt://localhost', ca_file = 'ca.pem'", "`ca_file` needs `mqtts://`"),
    ] {
        let message = parse_feature_names(&format!("source = [{{ {keys} }}]")).unwrap_err();
        assert!(message.contains(cause), "{keys}: {message}");
    }
}
