//! Qos.

use crate::model::{Feature, Marks};
use crate::networks::Subject;
use crate::objects::cluster::ClusterDelta;
use crate::ovn::plan::Plan;
use crate::topology::Inputs;

#[derive(Debug, Default)]
pub(crate) struct Qos;

impl Feature for Qos {
    fn on_change(&mut self, _: &ClusterDelta, _: Inputs, _: &mut Marks) {}

    fn plan(&self, _: &Subject, _: Inputs, _: &mut Plan) {}
}
