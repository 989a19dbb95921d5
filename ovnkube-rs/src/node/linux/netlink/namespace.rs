//! Working inside another network namespace.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::thread;

use nix::sched::{CloneFlags, setns};
use nix::sys::statfs::{NSFS_MAGIC, fstatfs};
use rtnetlink::packet_route::RouteNetlinkMessage::{GetNsId, NewNsId};
use rtnetlink::packet_route::nsid::{NsidAttribute, NsidMessage};

use super::{ActionContext, KernelError, Netlink};

/// A network namespace other than the agent's own.
pub(in crate::node::linux) struct Namespace(File);

impl Namespace {
    pub fn open(path: &str) -> Result<Self, KernelError> {
        let open = || {
            // Open without blocking, in case the path is a FIFO, which would wait for a writer.
            let mut options = File::options();
            let file = options
                .read(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(path)?;
            if fstatfs(&file)?.filesystem_type() != NSFS_MAGIC {
                return Err(io::Error::other(
                    "it is not a namespace; an agent in a container needs its directory mounted \
                     with HostToContainer propagation",
                ));
            }
            if file.metadata()?.ino() == fs::metadata("/proc/thread-self/ns/net")?.ino() {
                return Err(io::Error::other("it is the host's own"));
            }
            Ok(Self(file))
        };
        open().attempt(|| format!("use the network namespace {path}"))
    }

    /// The network namespaces that `host` has links into, by their nsid. A runtime either mounts a
    /// pod's namespace in `/run/netns`, or keeps a process in it.
    pub fn find_all(host: &mut Netlink) -> Result<HashMap<i32, Self>, KernelError> {
        let entries = |folder| fs::read_dir(folder).into_iter().flatten().flatten();
        let mounted = entries("/run/netns").map(|entry| entry.path());
        let of_processes = entries("/proc").map(|entry| entry.path().join("ns/net"));
        let (mut found, mut seen) = (HashMap::new(), HashSet::new());
        for path in mounted.chain(of_processes) {
            if fs::metadata(&path).is_ok_and(|file| seen.insert(file.ino()))
                && let Ok(namespace) = Self::open(&path.to_string_lossy())
                && let Some(id) = namespace.id_in(host)?
            {
                found.insert(id, namespace);
            }
        }
        Ok(found)
    }

    fn id_in(&self, host: &mut Netlink) -> Result<Option<i32>, KernelError> {
        let mut query = NsidMessage::default();
        query.attributes = vec![NsidAttribute::Fd(self.0.as_raw_fd().cast_unsigned())];
        let replies = host.request(GetNsId(query), 0);
        let replies = replies.attempt(|| "identify a network namespace".into())?;
        Ok(replies.into_iter().find_map(|reply| match reply {
            NewNsId(message) => message.attributes.into_iter().find_map(|it| match it {
                NsidAttribute::Id(id @ 0..) => Some(id),
                _ => None,
            }),
            _ => None,
        }))
    }

    /// Runs `work` in the namespace, and blocks until it is done. It uses a new thread, so that no
    /// thread has to switch back.
    pub fn enter<T: Send>(
        &self,
        work: impl FnOnce(&mut Netlink) -> Result<T, KernelError> + Send,
    ) -> Result<T, KernelError> {
        let action = || "enter the pod's network namespace".to_owned();
        thread::scope(|scope| {
            let inside = thread::Builder::new().spawn_scoped(scope, || {
                setns(&self.0, CloneFlags::CLONE_NEWNET).attempt(action)?;
                work(&mut Netlink::open()?)
            });
            let outcome = inside.attempt(action)?.join();
            outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
