//! Resolves `--data` arguments to byte streams: files, directories, gzip and standard input.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;

use crate::error::{Error, ErrorKind};

const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];
/// The signatures of ZIP (including .xlsx), .xls and Parquet files.
const BINARY_MAGICS: [&[u8]; 3] = [b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15"];
const TABLE_EXTENSIONS: [&str; 5] = ["csv", "tsv", "txt", "dat", "log"];

/// Opens `path`, or standard input for `-`, and decompresses it if it is gzipped.
pub(crate) fn open(path: &Path) -> Result<Box<dyn Read>, Error> {
    let bytes: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = BufReader::new(bytes);
    match bytes.fill_buf()? {
        start if start.starts_with(GZIP_MAGIC) => Ok(Box::new(MultiGzDecoder::new(bytes))),
        start if BINARY_MAGICS.iter().any(|magic| start.starts_with(magic)) => {
            Err(ErrorKind::BinaryFile.into())
        }
        _ => Ok(Box::new(bytes)),
    }
}

/// The content of a directory, with each list in natural order: `log2` before `log10`.
#[derive(Default)]
pub(crate) struct DirectoryListing {
    pub tables: Vec<PathBuf>,
    pub others: Vec<PathBuf>,
}

/// Lists the entries of `directory` that are not hidden.
pub(crate) fn list_directory(directory: &Path) -> Result<DirectoryListing, Error> {
    let entries = directory.read_dir()?.map(|entry| entry.map(|entry| entry.path()));
    let mut paths = entries.collect::<Result<Vec<_>, _>>()?;
    paths.retain(|path| !get_file_name(path).starts_with('.'));
    paths.sort_by_cached_key(|path| pad_numbers(&get_file_name(path)));
    let is_table = |path: &PathBuf| path.is_file() && split_extension(path).is_some();
    let (tables, others): (Vec<_>, _) = paths.into_iter().partition(is_table);
    if tables.is_empty() {
        return Err(ErrorKind::EmptyDirectory.into());
    }
    Ok(DirectoryListing { tables, others })
}

pub(crate) fn get_file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Returns `pump` for `logs/pump.csv.gz`, and `stdin` for `-`.
pub(crate) fn get_stem(path: &Path) -> String {
    match split_extension(path) {
        _ if path == "-" => "stdin".into(),
        Some(stem) => stem,
        None => path.file_prefix().unwrap_or_default().to_string_lossy().into_owned(),
    }
}

/// Returns the file name without its extension, if that is the extension of a table.
fn split_extension(path: &Path) -> Option<String> {
    let name = get_file_name(path);
    let (stem, extension) = name.strip_suffix(".gz").unwrap_or(&name).rsplit_once('.')?;
    TABLE_EXTENSIONS.contains(&&*extension.to_lowercase()).then(|| stem.to_owned())
}

/// Pads each run of digits with zeros, so that text order equals numeric order.
fn pad_numbers(name: &str) -> String {
    let chars = Vec::from_iter(name.chars());
    let runs = chars.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
    let pad = |run: &[char]| match run[0].is_ascii_digit() {
        true => format!("{:0>20}", String::from_iter(run)),
        false => String::from_iter(run),
    };
    runs.map(pad).collect()
}
