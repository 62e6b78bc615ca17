//! The pages of one row group of Parquet, fetched and decompressed.

use std::io::Read;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::RowGroups;
use parquet::basic::Compression;
use parquet::column::page::{Page, PageIterator, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData, RowGroupMetaData};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;

use super::snappy;
use crate::connectors::OpenFile;
use crate::error::Error;

/// A column chunk up to this size comes from an object store in one request, and a larger one page by page.
const MOST_FETCHED: u64 = 64 << 20;

pub struct GroupPages<'a> {
    file: Arc<Fetched>,
    metadata: &'a ParquetMetaData,
    group: &'a RowGroupMetaData,
}

impl<'a> GroupPages<'a> {
    pub fn new(
        file: &OpenFile,
        metadata: &'a ParquetMetaData,
        group: usize,
        mask: &ProjectionMask,
    ) -> crate::error::Result<Self> {
        let (group, mut parts) = (metadata.row_group(group), vec![]);
        for (_, chunk) in group.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf)) {
            let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset());
            let (Ok(start), Ok(length)) = (u64::try_from(start), u64::try_from(chunk.compressed_size())) else {
                return Err(Error::data("its footer is damaged"));
            };
            if !file.is_local() && length <= MOST_FETCHED {
                parts.push((start, file.read_range(start..start + length)?));
            }
        }
        Ok(Self { file: Arc::new(Fetched { file: file.clone(), parts }), metadata, group })
    }

    /// Into how many runs of rows it is worth cutting. Each must decode the dictionaries and a page of each column anew.
    pub fn most_parts(&self, mask: &ProjectionMask) -> u64 {
        let (mut whole, mut again) = (0.0, 1.0);
        for (_, chunk) in self.group.columns().iter().enumerate().filter(|(leaf, _)| mask.leaf_included(*leaf)) {
            let dictionary = chunk.dictionary_page_offset().map_or(0, |start| chunk.data_page_offset().abs_diff(start));
            whole += chunk.compressed_size() as f64;
            again += dictionary as f64 + chunk.compressed_size() as f64 * self.page_share(chunk).unwrap_or(1.0);
        }
        (whole / (3.0 * again)) as u64
    }

    /// The share of the rows that is in the first page, where pages can be skipped without decoding them.
    fn page_share(&self, chunk: &ColumnChunkMetaData) -> Option<f64> {
        (chunk.column_descr().max_rep_level() == 0).then_some(())?;
        let mut pages = SerializedPageReader::new(self.file.clone(), chunk, self.num_rows(), None).ok()?;
        if pages.peek_next_page().ok()??.is_dict {
            pages.skip_next_page().ok()?;
        }
        Some(pages.peek_next_page().ok()??.num_levels?.max(1) as f64 / self.num_rows() as f64)
    }
}

impl RowGroups for GroupPages<'_> {
    fn num_rows(&self) -> usize {
        self.group.num_rows() as usize
    }

    fn column_chunks(&self, leaf: usize) -> Result<Box<dyn PageIterator>> {
        let chunk = self.group.column(leaf);
        let read = |chunk| SerializedPageReader::new(self.file.clone(), chunk, self.num_rows(), None);
        let pages: Box<dyn PageReader> = if chunk.compression() == Compression::SNAPPY {
            let as_stored = chunk.clone().into_builder().set_compression(Compression::UNCOMPRESSED).build()?;
            Box::new(SnappyPages(read(&as_stored)?))
        } else {
            Box::new(read(chunk)?)
        };
        Ok(Box::new(OneChunk(Some(pages))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::once(self.group))
    }

    fn metadata(&self) -> &ParquetMetaData {
        self.metadata
    }
}

struct OneChunk(Option<Box<dyn PageReader>>);

impl Iterator for OneChunk {
    type Item = Result<Box<dyn PageReader>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}

impl PageIterator for OneChunk {}

/// Decompresses the pages of a reader that takes them for uncompressed.
struct SnappyPages(SerializedPageReader<Fetched>);

impl PageReader for SnappyPages {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        let Some(mut page) = self.0.get_next_page()? else { return Ok(None) };
        let (buffer, levels) = match &mut page {
            Page::DataPageV2 { is_compressed: false, .. } => return Ok(Some(page)),
            Page::DataPageV2 { buf, def_levels_byte_len, rep_levels_byte_len, .. } => {
                (buf, *def_levels_byte_len as usize + *rep_levels_byte_len as usize)
            }
            Page::DataPage { buf, .. } | Page::DictionaryPage { buf, .. } => (buf, 0),
        };
        // Levels are stored as they are, and a page of only NULLs may have nothing after them.
        if buffer.len() != levels {
            let plain = buffer.split_at_checked(levels).and_then(|(levels, rest)| snappy::decompress(levels, rest));
            *buffer = plain.ok_or_else(|| ParquetError::General("its Snappy compression is damaged".into()))?.into();
        }
        Ok(Some(page))
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.0.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.0.skip_next_page()
    }

    fn at_record_boundary(&mut self) -> Result<bool> {
        self.0.at_record_boundary()
    }
}

impl Iterator for SnappyPages {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

/// A file of which some parts are already here.
struct Fetched {
    file: OpenFile,
    parts: Vec<(u64, Bytes)>,
}

impl Fetched {
    fn from(&self, start: u64) -> Option<Bytes> {
        let (at, part) = self.parts.iter().find(|(at, part)| (*at..at + part.len() as u64).contains(&start))?;
        Some(part.slice((start - at) as usize..))
    }
}

impl Length for Fetched {
    fn len(&self) -> u64 {
        self.file.size()
    }
}

impl ChunkReader for Fetched {
    type T = Box<dyn Read>;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        Ok(self
            .from(start)
            .map_or_else(|| Box::new(self.file.reader(start)) as Self::T, |part| Box::new(part.reader())))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        let part = self.from(start).filter(|part| part.len() >= length);
        part.map_or_else(|| self.file.get_bytes(start, length), |part| Ok(part.slice(..length)))
    }
}
