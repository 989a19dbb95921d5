//! The number that each EgressIP has as its mark annotation.

use std::ops::Range;

use foldhash::{HashMap, HashSet};
use smol_str::SmolStr;

use crate::objects::EgressIp;
use crate::objects::store::Store;

const RANGE: Range<u32> = 50_000..55_000;

/// The marks that are still to be recorded, by the object's name.
pub(super) type PacketMarks = HashMap<SmolStr, u32>;

/// Of two objects that record one mark, as after a copy, the older keeps it. Objects beyond the
/// size of the range get none.
pub(super) fn assign(objects: &Store<EgressIp>, previous: &PacketMarks) -> PacketMarks {
    let mut unmarked = Vec::from_iter(objects.iter());
    unmarked.sort_by_key(|it| it.rank());
    let (mut taken, mut marks) = (HashSet::default(), PacketMarks::default());
    let mut take = |mark: &u32| RANGE.contains(mark) && taken.insert(*mark);
    unmarked.retain(|object| {
        let recorded = object.mark.as_ref().and_then(|it| it.parse().ok());
        recorded.filter(&mut take).is_none()
    });
    unmarked.retain(|object| {
        let offered = previous.get(object.name()).copied().filter(&mut take);
        marks.extend(offered.map(|mark| (object.name().clone(), mark)));
        offered.is_none()
    });
    let names = unmarked.into_iter().map(|it| it.name().clone());
    marks.extend(names.zip(RANGE.filter(take)));
    marks
}
