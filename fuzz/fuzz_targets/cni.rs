#![no_main]

use ovnkube_cni::Request;

// Parses the input as the agent parses a request, and as the plugin parses its call: `NAME=VALUE`
// lines, a blank line, and the network configuration.
libfuzzer_sys::fuzz_target!(|input: &str| {
    if let Ok(request) = serde_json::from_str::<Request>(input) {
        let _ = request.call();
    }
    let Some((variables, config)) = input.split_once("\n\n") else {
        return;
    };
    let variable = |name: &str| {
        let mut pairs = variables.lines().filter_map(|line| line.split_once('='));
        Some(pairs.find(|(key, _)| *key == name)?.1.to_owned())
    };
    let request = Request::new(variable, config.into());
    let sent = serde_json::to_string(&request).unwrap();
    let received: Request = serde_json::from_str(&sent).unwrap();
    assert_eq!(request.call().is_ok(), received.call().is_ok());
});
