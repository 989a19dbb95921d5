//! A log file that is rotated by size: `NAME.1` is the newest of its backups.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(Clone, Copy)]
pub struct Rotation {
    pub max_size: u64,
    pub max_backups: Option<u32>,
    pub max_age: Option<Duration>,
}

pub struct LogFile {
    path: PathBuf,
    rotation: Rotation,
    file: File,
    size: u64,
}

impl LogFile {
    pub fn open(path: &Path, rotation: Rotation) -> io::Result<Self> {
        if let Some(directory) = path.parent() {
            fs::create_dir_all(directory)?;
        }
        let file = File::options().create(true).append(true).open(path)?;
        let log = Self {
            path: path.to_owned(),
            rotation,
            size: file.metadata()?.len(),
            file,
        };
        log.prune();
        Ok(log)
    }

    fn backup(&self, number: u32) -> PathBuf {
        self.path.with_added_extension(number.to_string())
    }

    fn backups(&self) -> u32 {
        let present = (1..u32::MAX).take_while(|&number| self.backup(number).is_file());
        present.last().unwrap_or(0)
    }

    fn rotate(&mut self) -> io::Result<()> {
        match fs::symlink_metadata(&self.path) {
            // Not a regular file, such as /dev/stdout, so it must not be renamed.
            Ok(file) if !file.is_file() => return Ok(()),
            Ok(_) => {
                for number in (1..=self.backups()).rev() {
                    fs::rename(self.backup(number), self.backup(number + 1))?;
                }
                fs::rename(&self.path, self.backup(1))?;
            }
            // The file was removed, so there is nothing to rename.
            Err(_) => {}
        }
        *self = Self::open(&self.path, self.rotation)?;
        Ok(())
    }

    fn prune(&self) {
        let age = |path: &Path| path.metadata().ok()?.modified().ok()?.elapsed().ok();
        for number in (1..=self.backups()).rev() {
            let path = self.backup(number);
            let too_many = self.rotation.max_backups.is_some_and(|most| number > most);
            let too_old = self.rotation.max_age.is_some() && age(&path) > self.rotation.max_age;
            if !(too_many || too_old) || fs::remove_file(path).is_err() {
                return;
            }
        }
    }
}

impl Write for LogFile {
    /// The logger hands over whole lines, so none is split between two files.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let length = line.len() as u64;
        if self.size > 0 && self.size + length > self.rotation.max_size {
            // Reset the size even if rotation fails, so that it is retried only after another full
            // file's worth.
            self.size = 0;
            if let Err(error) = self.rotate() {
                let path = self.path.display();
                writeln!(io::stderr(), "--logfile: cannot rotate {path}: {error}")?;
            }
        }
        self.file.write_all(line)?;
        self.size += length;
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    const DAY: Duration = Duration::from_secs(86_400);
    const TWO_LINES: Rotation = Rotation {
        max_size: 4,
        max_backups: Some(2),
        max_age: Some(DAY),
    };

    fn log(path: &Path, rotation: Rotation, lines: &str) {
        let mut log = LogFile::open(path, rotation).unwrap();
        for line in lines.chars() {
            log.write_all(format!("{line}\n").as_bytes()).unwrap();
        }
    }

    fn listing(directory: &Path) -> Vec<String> {
        let describe = |file: fs::DirEntry| {
            let lines = fs::read_to_string(file.path()).unwrap().replace('\n', "");
            format!("{}={lines}", file.file_name().display())
        };
        let files = fs::read_dir(directory).unwrap().map(Result::unwrap);
        let mut files: Vec<_> = files.map(describe).collect();
        files.sort();
        files
    }

    #[test]
    fn the_newest_lines_are_kept_across_restarts() {
        let scratch = tempfile::tempdir().unwrap();
        let directory = scratch.path().join("new");
        log(&directory.join("a.log"), TWO_LINES, "123");
        log(&directory.join("a.log"), TWO_LINES, "456789");
        assert_eq!(listing(&directory), ["a.log.1=78", "a.log.2=56", "a.log=9"]);
    }

    #[test]
    fn old_backups_go_unless_there_is_no_limit() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("a");
        let unlimited = Rotation {
            max_backups: None,
            max_age: None,
            ..TWO_LINES
        };
        log(&path, unlimited, "1234567");
        let second = File::options().write(true).open(scratch.path().join("a.2"));
        let long_ago = SystemTime::now() - 2 * DAY;
        second.unwrap().set_modified(long_ago).unwrap();
        log(&path, unlimited, "");
        assert_eq!(
            listing(scratch.path()),
            ["a.1=56", "a.2=34", "a.3=12", "a=7"]
        );
        log(&path, TWO_LINES, "");
        assert_eq!(listing(scratch.path()), ["a.1=56", "a=7"]);
    }

    #[cfg(unix)]
    #[test]
    fn a_link_is_never_renamed() {
        let scratch = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("target", scratch.path().join("link")).unwrap();
        log(&scratch.path().join("link"), TWO_LINES, "12345");
        assert_eq!(listing(scratch.path()), ["link=12345", "target=12345"]);
    }
}
