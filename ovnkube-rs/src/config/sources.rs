//! Picks each setting's text from the flags, the file or the environment, and remembers which.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fmt::Display;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::file::{self, Entry};
use super::parse::{self, Parsed};
use super::setting::{Setting, Support};
use super::{ConfigError, table};

/// The value of each flag that was given, by its name without dashes.
pub(super) type Flags = BTreeMap<String, String>;

/// The machine's own sources of settings. The default has none.
#[derive(Default)]
pub(super) struct Host {
    pub variables: HashMap<OsString, OsString>,
    pub default_file: Option<PathBuf>,
    pub service_account: Option<PathBuf>,
}

impl Host {
    pub fn current() -> Self {
        // A Windows HostProcess container sees the host's file system, and has its own files under
        // this mount point.
        let mut service_account =
            std::env::var_os("CONTAINER_SANDBOX_MOUNT_POINT").unwrap_or_default();
        service_account.push("/var/run/secrets/kubernetes.io/serviceaccount");
        Self {
            variables: std::env::vars_os().collect(),
            default_file: Some(table::CONFIG_FILE.default.into()),
            service_account: Some(service_account.into()),
        }
    }
}

/// Where a setting came from, in rising order of precedence.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Layer {
    Cluster,
    Environment,
    File,
    Flag,
}

#[derive(Clone)]
struct GivenValue {
    text: String,
    /// The setting as its user spelled it.
    name: String,
    layer: Layer,
}

#[derive(Clone, Default)]
pub(super) struct Sources {
    given: HashMap<&'static str, GivenValue>,
    pub warnings: Vec<String>,
    /// False while the cluster may yet supply the ranges that were not given.
    pub ranges_are_final: bool,
}

impl Sources {
    pub fn gather(flags: &Flags, host: &Host) -> Result<Self, ConfigError> {
        let mut sources = Self::default();
        let (path, entries) = config_file(flags, host)?;
        let name_of = |entry: &Entry| {
            let (section, key) = (&entry.section, &entry.key);
            format!("[{section}] {key} ({})", place(&path, entry.line))
        };
        let mut unread: HashMap<_, _> = (entries.iter())
            .map(|entry| ((entry.section.as_str(), entry.key.clone()), entry))
            .collect();
        for setting in table::all() {
            let mut found = Vec::new();
            let mut offer = |text: &str, name, layer| {
                let text = text.trim().to_owned();
                // An empty value counts as not given, because scripts pass unset variables as empty
                // values.
                found.extend((!text.is_empty()).then_some(GivenValue { text, name, layer }));
            };
            for flag in setting.flags() {
                if let Some(text) = flags.get(flag) {
                    offer(text, format!("--{flag}"), Layer::Flag);
                }
            }
            for (section, key) in setting.file_keys() {
                if let Some(entry) = unread.remove(&(section, key.to_ascii_lowercase())) {
                    if entry.is_bare && !setting.is_switch() {
                        return Err(ConfigError::new(name_of(entry), "needs a value"));
                    }
                    offer(&entry.value, name_of(entry), Layer::File);
                }
            }
            if let Some(name) = setting.variable
                && let Some(text) = host.variables.get(&OsString::from(name))
            {
                let text = text.to_str();
                let text = text.ok_or_else(|| ConfigError::new(name, "is not UTF-8"))?;
                offer(text, format!("${name}"), Layer::Environment);
            }
            sources.choose(setting, found)?;
        }
        sources.refuse_missing_features()?;
        sources.supply_implied_settings();
        let mut unknown: Vec<_> = unread.into_values().collect();
        unknown.sort_by_key(|entry| entry.line);
        let warning = |entry: &Entry| {
            // Do not quote a bare word: it may be part of a token that wrapped onto this line.
            let name = match entry.is_bare {
                true => place(&path, entry.line),
                false => name_of(entry),
            };
            format!("{name}: no such key; it is ignored")
        };
        sources.warnings.extend(unknown.into_iter().map(warning));
        Ok(sources)
    }

    /// Uses the first of `found`, which is sorted by falling precedence.
    fn choose(&mut self, setting: &Setting, found: Vec<GivenValue>) -> Result<(), ConfigError> {
        let mut found = found.into_iter();
        let Some(given) = found.next() else {
            return Ok(());
        };
        let name = &given.name;
        let is_default = given.is_default(setting)?;
        match setting.support {
            Support::Unneeded if !is_default => {
                let warning = format!("{name}: ovnkube-rs does not need it; it has no effect");
                self.warnings.push(warning);
            }
            Support::Gate if !is_default => self.warnings.push(format!(
                "{name}: ovnkube-rs does not have this feature; an object that uses it is refused"
            )),
            Support::Used if is_default => {
                let differs =
                    |other: &GivenValue| other.is_default(setting).is_ok_and(|same| !same);
                if let Some(GivenValue { name: weaker, .. }) = found.find(differs) {
                    self.warnings.push(format!(
                        "{name} restores the default over {weaker}, which Go ovnkube would keep"
                    ));
                }
            }
            _ => {}
        }
        self.given.insert(setting.flag, given);
        Ok(())
    }

    /// Names them all, so that a command line is not corrected one start at a time.
    fn refuse_missing_features(&self) -> Result<(), ConfigError> {
        let missing = table::all().filter(|setting| setting.support == Support::Missing);
        let given = missing.filter(|setting| self.differs_from_default(setting));
        let names = Vec::from_iter(given.map(|setting| self.name(setting)));
        let problem = match names[..] {
            [] => return Ok(()),
            [_] => "ovnkube-rs does not have this feature; remove the setting",
            _ => "ovnkube-rs does not have these features; remove the settings",
        };
        Err(ConfigError::new(names.join(", "), problem))
    }

    fn supply_implied_settings(&mut self) {
        // Go ovnkube's webhook refuses the annotation by which a node reports a lower MTU.
        if self.is_given(table::CERT_DIR) {
            self.supply(table::MTU, table::MTU.default, "--mtu");
        }
        // After v1.3.0 Go ovnkube has only a zone per node, and none of these flags.
        let says_mode = [
            table::INIT_MASTER,
            table::INTERCONNECT,
            table::ZONE,
            table::NB_ADDRESS,
            table::SB_ADDRESS,
        ];
        if says_mode.into_iter().any(|setting| self.is_given(setting)) {
            return;
        }
        let [manager, controller, node] = [
            table::INIT_CLUSTER_MANAGER,
            table::INIT_ZONE_CONTROLLER,
            table::INIT_NODE,
        ]
        .map(|role| self.given_text(role).map(str::to_owned));
        match (manager, controller, node) {
            (Some(_), None, None) => {}
            (None, Some(_), Some(node)) => self.supply(table::ZONE, &node, "--init-node"),
            _ => return,
        }
        self.supply(table::INTERCONNECT, "true", "--enable-interconnect");
    }

    pub fn differs_from_default(&self, setting: &Setting) -> bool {
        let given = self.given.get(setting.flag);
        given.is_some_and(|given| matches!(given.is_default(setting), Ok(false)))
    }

    /// Sets `setting`, unless it was given, to a value that follows from `name`: a Kubernetes object
    /// or another setting.
    pub fn supply(&mut self, setting: &Setting, text: &str, name: &str) {
        self.given.entry(setting.flag).or_insert(GivenValue {
            text: text.to_owned(),
            name: name.to_owned(),
            layer: Layer::Cluster,
        });
    }

    /// Where the setting was given; `None` if it has its default.
    pub fn layer(&self, setting: &Setting) -> Option<Layer> {
        self.given.get(setting.flag).map(|given| given.layer)
    }

    pub fn is_given(&self, setting: &Setting) -> bool {
        self.layer(setting).is_some()
    }

    /// The setting's name for messages, spelled as the user gave it.
    pub fn name(&self, setting: &Setting) -> String {
        let given = self.given.get(setting.flag);
        given.map_or_else(|| format!("--{}", setting.flag), |given| given.name.clone())
    }

    /// The text as given, or else the default.
    pub fn text(&self, setting: &Setting) -> &str {
        let given = self.given.get(setting.flag);
        given.map_or(setting.default, |given| &given.text)
    }

    /// `None` unless it was given.
    pub fn given_text(&self, setting: &Setting) -> Option<&str> {
        self.is_given(setting).then(|| self.text(setting))
    }

    pub fn get<T>(
        &self,
        setting: &Setting,
        parse: impl FnOnce(&str) -> Parsed<T>,
    ) -> Result<T, ConfigError> {
        parse(self.text(setting)).map_err(|problem| self.error(setting, problem))
    }

    /// `None` unless it was given.
    pub fn optional<T>(
        &self,
        setting: &Setting,
        parse: impl FnOnce(&str) -> Parsed<T>,
    ) -> Result<Option<T>, ConfigError> {
        let given = self.is_given(setting);
        given.then(|| self.get(setting, parse)).transpose()
    }

    pub fn error(&self, setting: &Setting, problem: impl Display) -> ConfigError {
        ConfigError::new(self.name(setting), problem)
    }
}

impl GivenValue {
    fn is_default(&self, setting: &Setting) -> Result<bool, ConfigError> {
        if !setting.is_switch() {
            return Ok(self.text.eq_ignore_ascii_case(setting.default));
        }
        let on = parse::boolean(&self.text);
        let on = on.map_err(|problem| ConfigError::new(&self.name, problem))?;
        Ok(parse::boolean(setting.default) == Ok(on))
    }
}

fn config_file(flags: &Flags, host: &Host) -> Result<(PathBuf, Vec<Entry>), ConfigError> {
    let given = flags.get(table::CONFIG_FILE.flag);
    let given = given.filter(|path| !path.is_empty()).map(PathBuf::from);
    let may_be_absent = given.is_none();
    let Some(path) = given.or_else(|| host.default_file.clone()) else {
        return Ok(Default::default());
    };
    let text = match file::read_text(&path) {
        Ok(text) => text,
        Err(error) if may_be_absent && error.kind() == ErrorKind::NotFound => String::new(),
        Err(error) => {
            let problem = format!("cannot read {}: {error}", path.display());
            return Err(ConfigError::new("--config-file", problem));
        }
    };
    match file::parse(&text) {
        Ok(entries) => Ok((path, entries)),
        Err(error) => Err(ConfigError::new(place(&path, error.line), error.problem)),
    }
}

fn place(path: &Path, line: usize) -> String {
    format!("{}, line {line}", path.display())
}
