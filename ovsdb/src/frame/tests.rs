use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

fn feed<'a>(
    framer: &mut Framer,
    pieces: impl IntoIterator<Item = &'a [u8]>,
) -> Result<Vec<Message>, Error> {
    let mut messages = Vec::new();
    for piece in pieces {
        framer.space().put_slice(piece);
        while let Some(message) = framer.next_message()? {
            messages.push(message);
        }
    }
    Ok(messages)
}

fn frame(stream: &[u8], piece: usize) -> Result<Vec<Message>, Error> {
    feed(&mut Framer::new(&Options::default()), stream.chunks(piece))
}

fn tricky_json() -> impl Strategy<Value = Value> {
    let text = r#"[\\"{}\[\]:, aé\n]{0,8}"#;
    let leaf = prop_oneof![
        any::<i32>().prop_map(Value::from),
        text.prop_map(Value::from)
    ];
    leaf.prop_recursive(4, 16, 3, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((text, inner), 0..3).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn messages_survive_any_split(
        results in prop::collection::vec(tricky_json(), 1..4),
        pretty: bool,
    ) {
        let mut stream = String::new();
        for (id, result) in results.iter().enumerate() {
            let message = json!({"id": id, "result": result, "error": null, "x:,": result});
            stream += &if pretty { format!("{message:#}\r\n") } else { message.to_string() };
        }
        let stream = stream.as_bytes();
        let whole = frame(stream, stream.len()).unwrap();
        prop_assert_eq!(whole.len(), results.len());
        for (id, (message, result)) in whole.iter().zip(&results).enumerate() {
            let parse = |json: &Option<Bytes>| {
                json.as_ref().map(|json| serde_json::from_slice::<Value>(json).unwrap())
            };
            prop_assert_eq!(parse(&message.id), Some(json!(id)));
            prop_assert_eq!(parse(&message.result), Some(result.clone()));
            prop_assert_eq!(parse(&message.error), None);
        }
        prop_assert_eq!(&frame(stream, 1).unwrap(), &whole);
        for at in 0..stream.len() {
            let halves = [&stream[..at], &stream[at..]];
            prop_assert_eq!(&feed(&mut Framer::new(&Options::default()), halves).unwrap(), &whole);
        }
    }

    #[test]
    fn garbage_gets_the_same_verdict_at_any_split(text in r#"\{([\\"{}\[\]:, 1]|"id"){0,24}"#) {
        let verdict = |piece| frame(text.as_bytes(), piece).map_err(|error| error.to_string());
        prop_assert_eq!(verdict(1), verdict(text.len()));
    }
}

#[test]
fn malformed_messages_are_refused() {
    for text in [
        "HTTP/1.1 400",
        "[1]",
        "{}",
        r#"{"id"}"#,
        r#"{"id":}"#,
        r#"{"id":1]"#,
        r#"{"id":1,}"#,
        r#"{"id","a"}"#,
        r#"{"id":1:"a":2}"#,
        "{id:1}",
    ] {
        assert!(frame(text.as_bytes(), 3).is_err(), "{text}");
    }
}

#[test]
fn limits_apply_before_a_message_ends() {
    let options = Options {
        max_message_bytes: 200,
        max_nesting: 4,
        ..Options::default()
    };
    let limit = |text: &str| match feed(&mut Framer::new(&options), [text.as_bytes()]) {
        Err(Error::Limit { limit, .. }) => Some(limit),
        other => other.map(|_| None).unwrap(),
    };
    assert_eq!(limit(r#"{"id":[[[]]]}"#), None);
    assert_eq!(limit(r#"{"id":[[[["#), Some(4));
    assert_eq!(limit(&format!(r#"{{"id":"{}"}}"#, "x".repeat(191))), None);
    assert_eq!(limit(&format!(r#"{{"id":"{}"#, "x".repeat(194))), Some(200));
    assert_eq!(limit(&format!("{{{}", r#""a":1,"#.repeat(17))), Some(16));
}

#[test]
fn the_framer_keeps_no_reference_to_a_large_message() {
    let stream = format!(r#"{{"result":"{}"}}{{"id""#, "x".repeat(4 * MAX_READ));
    let mut framer = Framer::new(&Options::default());
    let mut messages = feed(&mut framer, stream.as_bytes().chunks(MIN_READ)).unwrap();
    assert!(messages.remove(0).result.unwrap().is_unique());
    assert_eq!(feed(&mut framer, [&b":1}"[..]]).unwrap().len(), 1);
}
