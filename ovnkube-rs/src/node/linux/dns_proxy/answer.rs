//! What a DNS response says about addresses.

use std::net::IpAddr;

use hickory_proto::op::{Message, MessageType, ResponseCode};
use hickory_proto::rr::{Name, RData};
use smol_str::SmolStr;

use crate::net::domain::normalised_name;

const LONGEST_CHAIN: usize = 16;

#[derive(Debug, PartialEq)]
pub(super) struct Answer {
    /// The name that was asked for, and those that its CNAME records lead through.
    pub names: Vec<SmolStr>,
    /// The addresses at the end of that chain, each with its TTL in seconds.
    pub addresses: Vec<(IpAddr, u32)>,
}

impl Answer {
    /// `None` if it gives no address. Records for any other name are ignored.
    pub fn read(response: &[u8]) -> Option<Self> {
        let message = Message::from_vec(response).ok()?;
        let ([query], MessageType::Response, ResponseCode::NoError) = (
            &message.queries[..],
            message.metadata.message_type,
            message.metadata.response_code,
        ) else {
            return None;
        };
        let records = |name: Name| message.answers.iter().filter(move |it| it.name == name);
        let chain = std::iter::successors(Some(&query.name), |&name| {
            records(name.clone()).find_map(|record| match &record.data {
                RData::CNAME(target) => Some(&target.0),
                _ => None,
            })
        });
        let chain = Vec::from_iter(chain.take(LONGEST_CHAIN));
        let addresses = records((*chain.last()?).clone())
            .filter_map(|record| Some((record.data.ip_addr()?, record.ttl)));
        let names = chain
            .iter()
            .filter_map(|it| normalised_name(&it.to_ascii()));
        let (names, addresses) = (names.collect(), Vec::from_iter(addresses));
        (!addresses.is_empty()).then_some(Self { names, addresses })
    }
}

#[cfg(test)]
mod tests {
    use hickory_proto::op::{OpCode, Query};
    use hickory_proto::rr::rdata::CNAME;
    use hickory_proto::rr::{Record, RecordType};

    use super::*;

    fn response(asked: &str, records: &[(&str, &str)]) -> Vec<u8> {
        let name = |text| Name::from_ascii(text).unwrap();
        let mut message = Message::response(1, OpCode::Query);
        message.add_query(Query::query(name(asked), RecordType::A));
        message.add_answers(records.iter().map(|&(owner, value)| {
            let data = (value.parse::<IpAddr>().map(RData::from))
                .unwrap_or_else(|_| RData::CNAME(CNAME(name(value))));
            Record::from_rdata(name(owner), 7, data)
        }));
        message.to_vec().unwrap()
    }

    #[test]
    fn only_the_end_of_the_asked_names_chain_gives_addresses() {
        let records = [
            ("other.org.", "192.0.2.9"),
            ("cdn.net.", "192.0.2.1"),
            ("a.org.", "CDN.net."),
        ];
        let answer = Answer::read(&response("A.org.", &records)).unwrap();
        assert_eq!(answer.names, ["a.org", "cdn.net"]);
        assert_eq!(answer.addresses, [("192.0.2.1".parse().unwrap(), 7)]);
    }

    #[test]
    fn a_loop_or_a_cut_response_gives_nothing() {
        let circle = [("a.org.", "b.org."), ("b.org.", "a.org.")];
        assert_eq!(Answer::read(&response("a.org.", &circle)), None);
        let whole = response("a.org.", &[("a.org.", "192.0.2.1")]);
        assert!(Answer::read(&whole).is_some());
        assert!((0..whole.len()).all(|length| Answer::read(&whole[..length]).is_none()));
    }
}
