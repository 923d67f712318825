//! The column `models.model`.
//!
//! A model's CBOR is mostly floats. They are taken out of it and grouped by byte position, so that
//! the exponents compress well, and the zero low bytes of rounded weights take no space.

use std::io::Read;

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use ciborium_ll::{Decoder, Encoder, Header, simple};
use flate2::bufread::ZlibDecoder;
use reticent_model::Model;
use reticent_service::storage::Cbor;
use rusqlite::types::{FromSql, ValueRef};
use zlib_rs::{DeflateConfig, ReturnCode, Strategy, compress_bound, compress_slice};

/// Marks the position of a float. Serde never writes this value.
const PLACEHOLDER: Header = Header::Simple(simple::UNDEFINED);
/// The first byte of an encoded [`StoredModel`]. Format 1 stored the model's own CBOR, a map.
const PAIR_HEADER: u8 = 0x82;

/// The CBOR with placeholders, and each byte of its little-endian floats. Each is a zlib stream.
type StoredModel = (Bytes, [Bytes; 4]);

/// Returns the stored form of `model`.
pub fn encode_model(model: &Model) -> Result<Vec<u8>> {
    compress_cbor(&Cbor(model).to_bytes()?)
}

/// Decodes the result of [`encode_model`], or a model of format 1.
pub fn decode_model(stored: &[u8]) -> Result<Model> {
    let cbor = match stored {
        [PAIR_HEADER, ..] => &decompress_cbor(stored)?,
        _ => stored,
    };
    Ok(Cbor::column_result(ValueRef::Blob(cbor))?.0)
}

fn compress_cbor(cbor: &[u8]) -> Result<Vec<u8>> {
    let mut planes = <[Vec<u8>; 4]>::default();
    let structure = map_headers(cbor, |header| match header {
        Header::Float(value) if f64::from(value as f32).to_bits() == value.to_bits() => {
            planes
                .iter_mut()
                .zip((value as f32).to_le_bytes())
                .for_each(|(plane, byte)| plane.push(byte));
            Some(PLACEHOLDER)
        }
        _ => Some(header),
    })?;
    let planes = planes.map(|plane| compress(&plane, Strategy::Rle));
    Ok(Cbor::<StoredModel>((compress(&structure, Strategy::Default), planes)).to_bytes()?)
}

fn decompress_cbor(stored: &[u8]) -> Result<Vec<u8>> {
    let Cbor::<StoredModel>((structure, planes)) = Cbor::column_result(ValueRef::Blob(stored))?;
    let planes = planes.iter().map(|plane| decompress(plane).map(Vec::into_iter));
    let mut planes = planes.collect::<Result<Vec<_>>>()?;
    map_headers(&decompress(&structure)?, |header| {
        if header != PLACEHOLDER {
            return Some(header);
        }
        let bytes = [planes[0].next()?, planes[1].next()?, planes[2].next()?, planes[3].next()?];
        Some(Header::Float(f32::from_le_bytes(bytes).into()))
    })
}

/// Copies `cbor`, with each item's header replaced by the result of `map`.
fn map_headers(mut cbor: &[u8], mut map: impl FnMut(Header) -> Option<Header>) -> Result<Vec<u8>> {
    let mut output = Vec::new();
    while !cbor.is_empty() {
        let header = Decoder::from(&mut cbor).pull().map_err(|error| anyhow!("{error:?}"))?;
        Encoder::from(&mut output).push(map(header).context("a float is missing")?)?;
        if let Header::Bytes(Some(len)) | Header::Text(Some(len)) = header {
            output.extend(cbor.split_off(..len).context("a string is truncated")?);
        }
    }
    Ok(output)
}

fn compress(bytes: &[u8], strategy: Strategy) -> Bytes {
    let mut buffer = vec![0; compress_bound(bytes.len())];
    let config = DeflateConfig { strategy, ..DeflateConfig::default() };
    let (compressed, code) = compress_slice(&mut buffer, bytes, config);
    assert_eq!(code, ReturnCode::Ok, "the buffer has the maximum compressed size");
    Bytes::copy_from_slice(compressed)
}

fn decompress(compressed: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    ZlibDecoder::new(compressed).read_to_end(&mut bytes)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cbor_round_trips_exactly() {
        let mut rng = fastrand::Rng::with_seed(0);
        let floats =
            Vec::from_iter((0..5_000).map(|_| f32::from_bits(rng.u32(..) >> rng.u32(..32))));
        let special = [0.0, -0.0, 1.5, f32::NAN, f32::INFINITY];
        let value =
            (floats, special, 0.1_f64, "\u{f7}", Bytes::from_static(&[0xf7, 0xfa]), None::<u8>);
        let cbor = Cbor(value).to_bytes().unwrap();
        assert_eq!(decompress_cbor(&compress_cbor(&cbor).unwrap()).unwrap(), cbor);
    }

    #[test]
    fn rounded_weight_takes_under_12_bits() {
        let mut rng = fastrand::Rng::with_seed(0);
        let weights = (0..40_000).map(|_| f32::from_bits((rng.f32() - 0.5).to_bits() >> 16 << 16));
        let stored = compress_cbor(&Cbor(Vec::from_iter(weights)).to_bytes().unwrap()).unwrap();
        assert!(8 * stored.len() < 12 * 40_000, "{} bytes", stored.len());
    }
}
