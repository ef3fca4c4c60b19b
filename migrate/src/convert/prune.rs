//! Drops from a resource the least that makes our own check pass, and names it.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use itertools::chain;
use rolecall_api::instance::{Defaults, Instance};
use rolecall_api::json::text_of;
use rolecall_api::names::{Component, Key};
use rolecall_api::resource::strict;
use rolecall_api::resource::strict::{FaultKind, Faults, SpecFault};
use rolecall_api::{layout, resource};
use serde_json::{Value, json};

use super::{command, is_keyword, name, namespace, not_carried};

/// Without one of these fields, the instance would be a different one, open, out of reach or without its volumes.
const ESSENTIAL: [&str; 6] =
    ["metadata", "spec.service", "spec.auth", "spec.tls", "spec.redis.storage", "spec.engine"];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum PathSegment {
    Field(String),
    Item(usize),
}

/// Dropping one thing may leave another without its support, so it repeats. Each round removes a fault.
///
/// Returns the instance that the check makes of what is left.
pub fn prune(resource: &mut Value, notes: &mut Vec<String>) -> Result<Instance> {
    let key = Key { namespace: namespace(resource).unwrap_or("default").into(), name: name(resource).into() };
    let mut of_form = Faults::default();
    strict::check(&resource["spec"], &resource::schema()["properties"]["spec"], "spec", &mut of_form);
    // A value of the wrong type is a slip, and dropping it would hide what was meant.
    let is_slip = |it: &&SpecFault| !matches!(it.kind, FaultKind::UnknownField | FaultKind::UnknownChoice);
    if let Some(slip) = of_form.0.iter().find(is_slip) {
        bail!("{slip}");
    }
    loop {
        let faults = match Instance::check(key.clone(), resource, Defaults::CURRENT) {
            Ok(instance) => return Ok(instance),
            Err(Faults(faults)) => faults,
        };
        if faults.iter().any(|fault| repair(resource, fault, notes)) {
            continue;
        }
        let mut to_remove = BTreeMap::new();
        for fault in &faults {
            let segments = extent(resource, fault);
            if segments.len() < 2 || is_essential(fault) {
                bail!("{fault}");
            }
            to_remove.entry(segments).or_insert(fault);
        }
        notes.extend(
            to_remove.iter().map(|(segments, fault)| not_carried(&shown(resource, segments), &reason(fault))),
        );
        // Remove from the end, so that no list's items shift before their turn.
        to_remove.keys().rev().for_each(|segments| _ = remove(resource, segments));
    }
}

fn is_essential(fault: &SpecFault) -> bool {
    let is_harmless = fault.kind == FaultKind::UnknownField && !fault.path.starts_with("spec.auth");
    !is_harmless && ESSENTIAL.iter().any(|path| fault.path.starts_with(path))
}

/// Changes only the refused part of a command or a probe, and returns whether it did.
fn repair(resource: &mut Value, fault: &SpecFault, notes: &mut Vec<String>) -> bool {
    let within = |component: Component| {
        Some((component, fault.path.strip_prefix(&format!("spec.{}.", component.name()))?))
    };
    let Some((component, field)) = Component::BOTH.into_iter().find_map(within) else { return false };
    let pods = &mut resource["spec"][component.name()];
    match (field.strip_suffix(".exec.command"), &fault.kind) {
        (_, FaultKind::UnknownField) => return false,
        _ if field == "command" => return command::use_our_file(pods, component, notes),
        (_, FaultKind::RefusedOption(option)) if field.starts_with("command[") => {
            let (is_it, why) = (|name: &str, _: &[String]| name.eq_ignore_ascii_case(option), reason(fault));
            if !command::remove_options(pods, component, &is_it, &why, notes) {
                command::remove_whole(pods, component, &why, notes);
            }
        }
        (Some(probe), _) if probe.starts_with("custom") && pods[probe]["exec"].is_object() => {
            let verb = if probe == "customReadinessProbe" { "ready" } else { "alive" };
            pods[probe]["exec"]["command"] = json!([layout::AGENT_BINARY, "pod", verb]);
            notes.push(not_carried(
                &fault.path,
                "it needs that operator's script or user, so ours runs instead",
            ));
        }
        _ => return false,
    }
    true
}

/// Returns the least that makes sense to drop: half a probe or half a list's item does not.
fn extent(resource: &Value, fault: &SpecFault) -> Vec<PathSegment> {
    let mut segments = resolve(resource, &fault.path);
    let ends_it = |segment: &PathSegment| match segment {
        PathSegment::Field(name) => name.ends_with("Probe"),
        PathSegment::Item(_) => true,
    };
    if let Some(last) = segments.iter().position(ends_it).filter(|_| fault.kind != FaultKind::UnknownField) {
        segments.truncate(last + 1);
    }
    segments
}

/// Follows a path as far as it exists. A key may hold dots, so the value tells where each key ends.
fn resolve(mut value: &Value, path: &str) -> Vec<PathSegment> {
    let (path, mut segments) = (format!(".{path}"), Vec::new());
    let mut rest = path.as_str();
    loop {
        let field = rest.strip_prefix('.').and_then(|rest| {
            let mut ends = chain([rest.len()], rest.rmatch_indices(['.', '[']).map(|(at, _)| at));
            ends.find_map(|end| {
                let (key, after) = rest.split_at(end);
                value.get(key).map(|field| (PathSegment::Field(key.into()), field, after))
            })
        });
        let item = || {
            let (index, after) = rest.strip_prefix('[')?.split_once(']')?;
            let index = index.parse().ok()?;
            Some((PathSegment::Item(index), value.get(index)?, after))
        };
        let Some((segment, inner, after)) = field.or_else(item) else { return segments };
        segments.push(segment);
        (value, rest) = (inner, after);
    }
}

fn remove(value: &mut Value, segments: &[PathSegment]) -> Option<Value> {
    match segments {
        [PathSegment::Field(name)] => value.as_object_mut()?.remove(name),
        [PathSegment::Item(index)] => {
            value.as_array_mut().filter(|it| *index < it.len()).map(|it| it.remove(*index))
        }
        [PathSegment::Field(name), rest @ ..] => remove(value.get_mut(name)?, rest),
        [PathSegment::Item(index), rest @ ..] => remove(value.get_mut(index)?, rest),
        [] => None,
    }
}

/// An item goes by its name, since its place may not be the one that it had in the input.
fn shown(mut value: &Value, segments: &[PathSegment]) -> String {
    let mut path = String::new();
    for segment in segments {
        match segment {
            PathSegment::Field(name) => {
                value = &value[name];
                path += &format!(".{name}");
            }
            PathSegment::Item(index) => {
                value = &value[index];
                let setting = text_of(value).trim().split_once([' ', '\t']).map(|(key, _)| key);
                let name = setting.or(value["name"].as_str()).or(value["from"].as_str());
                let name = name.map(str::to_ascii_lowercase).filter(|name| is_keyword(name));
                path += &format!("[{}]", name.unwrap_or_else(|| index.to_string()));
            }
        }
    }
    path.trim_start_matches('.').into()
}

/// Returns the fault's text without the advice to remove the field, which has been followed.
fn reason(fault: &SpecFault) -> String {
    let text = fault.text.split_once(" is refused: ").map_or(&*fault.text, |(_, why)| why);
    text.split_once("; remove ").map_or(text, |(why, _)| why).into()
}
