//! The command line and `--help`, generated from the table of settings.

use std::ffi::OsString;
use std::path::Path;

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, ArgMatches, Command};

use super::setting::Setting;
use super::sources::{Flags, Host, Sources};
use super::{ApiAccess, Config, ConfigError, read, table};

const ABOUT: &str = "OVN-Kubernetes in Rust: the controller and the node agent of a pod network.";
const USAGE: &str = "ovnkube-rs --init-master NAME [OPTIONS]
       ovnkube-rs --init-node NAME [OPTIONS]
       ovnkube-rs --cleanup-node NAME [OPTIONS]
       ovnkube-rs COMMAND [OPTIONS]

Commands, each with a --help of its own:
  status       The leader, the databases, the nodes, and what is stuck
  explain      Whether a connection is allowed, and why
  check        Whether this host or every node is sound, or the cluster carries traffic
  flows        Connections as they happen, and the rules that allow or drop them
  capture      A pod's packets, as a pcap file
  bundle       One archive with what is needed to find a fault
  plan         The rows that a controller would write for some manifests
  diff         What a start would change in a live northbound database
  hand-back    Remove what would be in Go ovnkube's way when it takes the cluster back
  completions  Completions for a shell";
/// kubectl runs a program of this name for `kubectl ovnkube`.
const PLUGIN: &str = "kubectl-ovnkube";
const CONTEXT: &str = "context";
const NOTES: &str = "A flag takes one dash or two, and a switch is turned off by --switch=false. \
    A flag beats the config file, which beats the environment. \
    --help also shows each setting's key in the file, and its variable.";

impl Config {
    /// Reads the flags of the `ovnkube-rs` program, given without the program's name, over the
    /// config file, the environment and the pod's service account.
    ///
    /// ```
    /// use ovnkube_rs::Config;
    ///
    /// let error = Config::from_args(["--cluster-subnets=100.64.0.0/14"]).unwrap_err();
    /// assert!(error.to_string().contains("--gateway-v4-join-subnet"));
    /// ```
    pub fn from_args(
        args: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Result<Self, ConfigError> {
        Self::on_host(args, &Host::current())
    }

    /// Parses a call of one of the subcommands of `command`. Returns the settings, and the matches
    /// that hold the subcommand's own arguments.
    pub(crate) fn from_subcommand_args(
        args: &[OsString],
        command: Command,
    ) -> Result<(Self, ArgMatches), ConfigError> {
        let matches = parse_subcommand(args.iter().cloned(), command)?;
        let flags = given_flags(&matches);
        let mut host = Host::current();
        let mut sources = Sources::gather(&flags, &host)?;
        // Subcommands are run by people, so fall back on the kubeconfig that kubectl uses.
        let usual = std::env::home_dir().map(|home| home.join(".kube").join("config"));
        if let Some(path) = usual.filter(|path| path.is_file())
            && !sources.is_given(table::KUBECONFIG)
            && !sources.is_given(table::API_SERVER)
        {
            host.variables.insert("KUBECONFIG".into(), path.into());
            sources = Sources::gather(&flags, &host)?;
        }
        let mut config = read::config(sources, &host)?;
        match (matches.get_one::<String>(CONTEXT), &mut config.api_access) {
            (None, _) => {}
            (Some(name), ApiAccess::Kubeconfig { context, .. }) => *context = Some(name.clone()),
            (Some(_), _) => return Err(ConfigError::new("--context", "needs a kubeconfig")),
        }
        Ok((config, matches))
    }

    /// Whether this program was started as `kubectl ovnkube`.
    pub(crate) fn is_kubectl_plugin() -> bool {
        let program = std::env::args_os().next().unwrap_or_default();
        (Path::new(&program).file_stem()).is_some_and(|name| name.eq_ignore_ascii_case(PLUGIN))
    }

    /// A command with the flags that `--help` shows.
    pub(crate) fn documented_flags(program: &'static str) -> Command {
        let settings = table::GROUPS.iter().flat_map(|(_, group)| *group);
        let flags = settings.map(|it| documented(argument(it, it.flag), it).global(false));
        Command::new(program).args(flags)
    }

    /// Parses flags separated by spaces, and reads nothing of this machine. No role is needed.
    #[cfg(test)]
    pub(crate) fn for_test(flags: &str) -> Self {
        Self::on_host(flags.split_whitespace(), &Host::default()).unwrap()
    }

    pub(super) fn on_host(
        args: impl IntoIterator<Item = impl Into<OsString>>,
        host: &Host,
    ) -> Result<Self, ConfigError> {
        let flags = given_flags(&parse(args.into_iter().map(Into::into))?);
        read::config(Sources::gather(&flags, host)?, host)
    }
}

fn given_flags(matches: &ArgMatches) -> Flags {
    let given = |flag: &str| Some((flag.to_owned(), matches.get_one::<String>(flag)?.clone()));
    table::all()
        .flat_map(Setting::flags)
        .filter_map(given)
        .collect()
}

fn parse(args: impl Iterator<Item = OsString>) -> Result<ArgMatches, ConfigError> {
    let args = with_two_dashes(args, Dashes::Always)?;
    let matches = command().try_get_matches_from(&args);
    matches.map_err(|error| explain(&error, &args))
}

/// Accepts every setting, but `--help` shows only those that say where the cluster is.
fn parse_subcommand(
    args: impl Iterator<Item = OsString>,
    command: Command,
) -> Result<ArgMatches, ConfigError> {
    let args = with_two_dashes(args, Dashes::OnSettings)?;
    let program = match Config::is_kubectl_plugin() {
        true => "kubectl ovnkube",
        false => "ovnkube-rs",
    };
    let context = Arg::new(CONTEXT).long(CONTEXT).value_name("NAME");
    let command = with_hidden_settings(command.bin_name(program))
        .about("Looks into an OVN-Kubernetes pod network")
        .version(env!("CARGO_PKG_VERSION"))
        .arg_required_else_help(true)
        .subcommand_required(true)
        .mut_arg(table::KUBECONFIG.flag, |argument| {
            documented(argument, table::KUBECONFIG).visible_alias("kubeconfig")
        })
        .arg((context.global(true)).help("The kubeconfig's context, if not its current one"))
        .mut_arg(table::CONFIG_NAMESPACE.flag, |argument| {
            let usual = table::CONFIG_NAMESPACE.default;
            let help = format!("The namespace of the chart's pods and Lease [default: {usual}]");
            argument.hide(false).help(help)
        });
    command
        .try_get_matches_from(&args)
        .map_err(|error| match error.kind() {
            ErrorKind::DisplayHelp
            | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
            | ErrorKind::DisplayVersion => ConfigError::requested(error.to_string()),
            // `explain` avoids quoting a stray word, which may be a token.
            ErrorKind::UnknownArgument => explain(&error, &args),
            _ => {
                let text = error.to_string();
                let problem = text.trim_start_matches("error: ").split("\n\n").next();
                let words = Vec::from_iter(problem.into_iter().flat_map(str::split_whitespace));
                // A flag that comes before the subcommand may hold a token.
                let subcommand = args.first().filter(|it| !it.starts_with('-'));
                ConfigError::new(subcommand.map_or(program, String::as_str), words.join(" "))
            }
        })
}

fn with_hidden_settings(command: Command) -> Command {
    let hidden = |setting: &'static Setting| {
        (setting.flags()).map(move |flag| argument(setting, flag).hide(true))
    };
    command
        .no_binary_name(true)
        .args_override_self(true)
        .max_term_width(100)
        .args(table::all().flat_map(hidden))
}

fn command() -> Command {
    let mut command = with_hidden_settings(Command::new("ovnkube-rs"))
        .version(env!("CARGO_PKG_VERSION"))
        .about(ABOUT)
        .override_usage(USAGE)
        .after_help(NOTES);
    for (heading, group) in table::GROUPS {
        for setting in *group {
            command = command.mut_arg(setting.flag, |argument| {
                documented(argument, setting).help_heading(heading)
            });
        }
    }
    command
}

/// The argument for one flag. It is global, so that subcommands accept the same settings.
fn argument(setting: &Setting, flag: &'static str) -> Arg {
    let argument = Arg::new(flag)
        .long(flag)
        .action(ArgAction::Set)
        .global(true);
    match setting.placeholder {
        Some(placeholder) => argument.value_name(placeholder),
        None => argument
            .value_name("BOOL")
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true"),
    }
}

fn documented(argument: Arg, setting: &Setting) -> Arg {
    let help = match setting.default {
        "" | "false" => setting.help.to_owned(),
        default => format!("{} [default: {default}]", setting.help),
    };
    let key = setting.file_keys().last();
    let key = key.map(|(section, key)| format!("[{section}] {key}"));
    let variable = setting.variable.map(|name| format!("${name}"));
    let older = setting.older_flags.iter().map(|flag| format!("--{flag}"));
    let others: Vec<_> = key.into_iter().chain(variable).chain(older).collect();
    let long_help = match others.as_slice() {
        [] => help.clone(),
        others => format!("{help}\nAlso set by: {}", others.join(", ")),
    };
    argument.hide(false).help(help).long_help(long_help)
}

fn setting_of(argument: &str) -> Option<&'static Setting> {
    let name = argument.strip_prefix('-')?;
    let name = name.strip_prefix('-').unwrap_or(name);
    let name = name.split('=').next()?;
    table::all().find(|setting| setting.flags().any(|flag| flag == name))
}

/// Which single-dash arguments are rewritten with two dashes.
#[derive(PartialEq)]
enum Dashes {
    Always,
    /// Only the flags of settings, because a subcommand also has short flags, as in `-ojson`.
    OnSettings,
}

/// Turns Go's `-name value` into `--name=value`. The value may itself begin with a dash.
fn with_two_dashes(
    args: impl Iterator<Item = OsString>,
    dashes: Dashes,
) -> Result<Vec<String>, ConfigError> {
    let args = args.enumerate().map(|(index, argument)| {
        let not_text = |_| ConfigError::new(format!("argument {}", index + 1), "is not UTF-8");
        argument.into_string().map_err(not_text)
    });
    let mut args = args.collect::<Result<Vec<_>, _>>()?.into_iter();
    let mut rewritten = Vec::new();
    while let Some(mut argument) = args.next() {
        if dashes == Dashes::OnSettings && setting_of(&argument).is_none() {
            rewritten.push(argument);
            continue;
        } else if argument == "-v" {
            argument = "--version".to_owned();
        } else if argument.len() > 2 && argument.starts_with('-') && !argument.starts_with("--") {
            argument.insert(0, '-');
        }
        let takes_value = setting_of(&argument).is_some_and(|setting| !setting.is_switch());
        if takes_value && !argument.contains('=') {
            // A flag where a value belongs usually means that a shell variable was unset.
            let value = args.next().filter(|next| setting_of(next).is_none());
            let value = value.ok_or_else(|| ConfigError::new(&argument, "needs a value"))?;
            argument = format!("{argument}={value}");
        }
        rewritten.push(argument);
    }
    Ok(rewritten)
}

fn explain(error: &clap::Error, args: &[String]) -> ConfigError {
    let argument = error.get(ContextKind::InvalidArg).map(ToString::to_string);
    let argument = argument.unwrap_or_else(|| "the command line".to_owned());
    match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => {
            ConfigError::requested(error.to_string())
        }
        ErrorKind::UnknownArgument if argument.starts_with('-') => {
            let hint = match error.get(ContextKind::SuggestedArg) {
                Some(similar) => format!("did you mean {similar}?"),
                None => "see --help".to_owned(),
            };
            ConfigError::new(argument, format!("no such flag; {hint}"))
        }
        // The stray word may be a token, so the flag before it is named instead.
        ErrorKind::UnknownArgument => match args.windows(2).find(|pair| pair[1] == argument) {
            Some(pair) => {
                let flag = pair[0].split('=').next().unwrap_or_default();
                let problem = format!("is followed by a stray word; write a value as {flag}=VALUE");
                ConfigError::new(flag, problem)
            }
            None => ConfigError::new(argument, "is not a flag; see --help"),
        },
        other => ConfigError::new(argument, other),
    }
}
