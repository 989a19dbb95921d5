//! A cache of the host's endpoints or load balancers. Only this agent modifies them, so each is read
//! from Windows only once.

use std::collections::{BTreeMap, BTreeSet};

use tracing::{debug, warn};

use super::hcn::{self, HcnError, Object};
use crate::node::windows_plan::schema::Guid;
use crate::report::Report;

#[derive(Default)]
pub(super) struct ObjectCache<T> {
    /// Objects that we created are cached as we requested them. Windows may report them
    /// differently, and comparing with that would recreate them in every pass.
    pub objects: BTreeMap<Guid, T>,
}

impl<T: Object + Default> ObjectCache<T> {
    pub fn refresh(&mut self) -> Result<(), HcnError> {
        let ids: BTreeSet<_> = hcn::ids::<T>()?.into_iter().collect();
        self.objects.retain(|id, _| ids.contains(id));
        for id in ids {
            if !self.objects.contains_key(&id) {
                self.read(id)?;
            }
        }
        Ok(())
    }

    pub fn create(&mut self, object: T) -> Result<Guid, HcnError> {
        let id = hcn::create(&object)?;
        debug!("created {} {}", T::KIND, object.label());
        self.objects.insert(id, object);
        Ok(id)
    }

    pub fn delete(&mut self, id: Guid) -> Result<(), HcnError> {
        hcn::delete::<T>(id)?;
        if let Some(object) = self.objects.remove(&id) {
            debug!("deleted {} {}", T::KIND, object.label());
        }
        Ok(())
    }

    fn read(&mut self, id: Guid) -> Result<(), HcnError> {
        let object = match hcn::get(id) {
            // An unreadable object belongs to another program, and must not stop us from managing
            // ours.
            Err(error) if error.is_unreadable() => {
                warn!("{}", Report(&error));
                Some(T::default())
            }
            outcome => outcome?,
        };
        self.objects.extend(object.map(|object| (id, object)));
        Ok(())
    }
}
