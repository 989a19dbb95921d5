//! What a subcommand prints.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::Serialize;

/// What a subcommand found.
#[derive(Debug)]
#[non_exhaustive]
pub struct Findings {
    /// For standard output.
    pub text: String,
    /// The verdict, as the subcommand's `--help` describes it.
    pub status: ExitCode,
}

impl Findings {
    pub(super) fn new(text: String, status: u8) -> Self {
        let status = status.into();
        Self { text, status }
    }
}

#[derive(Debug, Args)]
pub(super) struct Output {
    /// Text for people, or JSON for scripts
    #[arg(
        short,
        long,
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    output: Format,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Output {
    pub fn render(&self, answer: &(impl Display + Serialize), status: u8) -> Result<Findings> {
        let text = match self.output {
            Format::Text => answer.to_string(),
            Format::Json => json(answer)?,
        };
        Ok(Findings::new(text, status))
    }
}

pub(super) fn json(answer: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(answer)? + "\n")
}

/// Writes aligned columns and a blank line, or nothing if there is no row.
pub(super) fn table<const N: usize>(
    f: &mut fmt::Formatter<'_>,
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> fmt::Result {
    let rows = Vec::from_iter([heading.map(String::from)].into_iter().chain(rows));
    if rows.len() == 1 {
        return Ok(());
    }
    let widest = |column: usize| rows.iter().map(|row| row[column].len()).max();
    let widths: [usize; N] = std::array::from_fn(|column| widest(column).unwrap_or(0));
    for row in &rows {
        let cells = row.iter().zip(widths);
        let line: String = cells
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        writeln!(f, "{}", line.trim_end())?;
    }
    writeln!(f)
}

/// Tells the user what a long command is doing, on standard error.
pub(super) fn progress(message: impl Display) {
    let _ = writeln!(io::stderr(), "{message}");
}

/// Counts finished steps, and reports them at most once a second.
pub(super) struct Progress {
    task: &'static str,
    done: usize,
    total: usize,
    shown_at: Instant,
}

impl Progress {
    pub fn start(task: &'static str, total: usize) -> Self {
        progress(format_args!("{task}: 0 of {total}"));
        Self {
            task,
            done: 0,
            total,
            shown_at: Instant::now(),
        }
    }

    pub fn advance(&mut self) {
        self.done += 1;
        if self.done == self.total || self.shown_at.elapsed() >= Duration::from_secs(1) {
            self.shown_at = Instant::now();
            progress(format_args!(
                "{}: {} of {}",
                self.task, self.done, self.total
            ));
        }
    }
}
