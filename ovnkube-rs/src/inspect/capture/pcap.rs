//! Writes packets in the classic pcap format, until a limit is reached.

use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use super::{Arguments, emit};
use crate::node::Tap;

/// It also says that times are in microseconds.
const MAGIC: u32 = 0xa1b2_c3d4;
/// 2.4, as two little-endian 16-bit numbers.
const VERSION: u32 = 0x0004_0002;
const ETHERNET: u32 = 1;

fn little_endian(fields: &[u32]) -> Vec<u8> {
    fields.iter().flat_map(|it| it.to_le_bytes()).collect()
}

/// Returns a line that says how many packets there were, and why it stopped.
pub(super) async fn record(
    mut tap: Tap,
    limits: &Arguments,
    interrupt: impl Future<Output = ()>,
) -> Result<String> {
    let header = little_endian(&[MAGIC, VERSION, 0, 0, limits.snaplen, ETHERNET]);
    emit(&header)?;
    let mut deadline = pin!(sleep(Duration::from_secs(limits.seconds)));
    let mut interrupt = pin!(interrupt);
    let mut buffer = vec![0; limits.snaplen as usize];
    let (mut packets, mut size) = (0, header.len() as u64);
    let cause = loop {
        if limits.count == Some(packets) {
            break "--count";
        }
        let packet = tokio::select! {
            biased;
            () = &mut deadline => break "--seconds",
            () = &mut interrupt => break "an interrupt",
            packet = tap.next(&mut buffer) => packet?,
        };
        let Some(packet) = packet else {
            break "the removal of the pod's interface";
        };
        let kept = &buffer[..packet.length.min(buffer.len())];
        let (seconds, micros) = (packet.time.as_secs() as u32, packet.time.subsec_micros());
        let mut record = little_endian(&[seconds, micros, kept.len() as u32, packet.length as u32]);
        record.extend_from_slice(kept);
        size += record.len() as u64;
        if size > limits.max_size << 20 {
            break "--max-size";
        }
        emit(&record)?;
        packets += 1;
    };
    let missed = tap.missed()?;
    Ok(format!(
        "{packets} packets captured, {missed} missed; stopped by {cause}"
    ))
}
