//! The definition of one setting: its flags, file keys, variable, default and help.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Support {
    Used,
    /// The setting tunes something that we lack or do differently. Giving it logs a warning.
    Unneeded,
    /// The setting turns on a feature that we lack, and that does nothing until an object uses it.
    /// Giving it logs a warning.
    Gate,
    /// The setting by itself changes what a network does, in a way that we lack. Giving it is an error.
    Missing,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Setting {
    pub flag: &'static str,
    /// Older names of the flag, highest precedence first. As in Go ovnkube, each overrides `flag`.
    pub older_flags: &'static [&'static str],
    /// What `--help` calls the value; `None` for a switch.
    pub placeholder: Option<&'static str>,
    /// The config file's section in which a key with the flag's own name sets this.
    section: Option<&'static str>,
    /// Other sections and keys, highest precedence first.
    keys: &'static [(&'static str, &'static str)],
    pub variable: Option<&'static str>,
    pub default: &'static str,
    pub help: &'static str,
    pub support: Support,
}

pub(super) const fn switch(flag: &'static str) -> Setting {
    Setting {
        flag,
        older_flags: &[],
        placeholder: None,
        section: None,
        keys: &[],
        variable: None,
        default: "false",
        help: "",
        support: Support::Used,
    }
}

pub(super) const fn value(flag: &'static str, placeholder: &'static str) -> Setting {
    Setting {
        placeholder: Some(placeholder),
        default: "",
        ..switch(flag)
    }
}

impl Setting {
    pub const fn older(mut self, flags: &'static [&'static str]) -> Self {
        self.older_flags = flags;
        self
    }

    pub const fn section(mut self, section: &'static str) -> Self {
        self.section = Some(section);
        self
    }

    pub const fn keys(mut self, keys: &'static [(&'static str, &'static str)]) -> Self {
        self.keys = keys;
        self
    }

    pub const fn variable(mut self, name: &'static str) -> Self {
        self.variable = Some(name);
        self
    }

    pub const fn default(mut self, text: &'static str) -> Self {
        self.default = text;
        self
    }

    pub const fn help(mut self, text: &'static str) -> Self {
        self.help = text;
        self
    }

    pub const fn unneeded(mut self) -> Self {
        self.support = Support::Unneeded;
        self
    }

    pub const fn gate(mut self) -> Self {
        self.support = Support::Gate;
        self
    }

    pub const fn missing(mut self) -> Self {
        self.support = Support::Missing;
        self
    }

    pub fn is_switch(&self) -> bool {
        self.placeholder.is_none()
    }

    /// Every flag that sets this, highest precedence first.
    pub fn flags(&self) -> impl Iterator<Item = &'static str> {
        self.older_flags.iter().copied().chain([self.flag])
    }

    /// Every section and key that sets this, highest precedence first.
    pub fn file_keys(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let like_the_flag = self.section.map(|section| (section, self.flag));
        like_the_flag.into_iter().chain(self.keys.iter().copied())
    }
}
